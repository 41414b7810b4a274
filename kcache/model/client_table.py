"""The frameworks that kcache serves, and their releases that it has been tested with."""

import re
from typing import NamedTuple


class Framework(NamedTuple):
    """A Python package that compiles for itself."""

    title: str
    package: str
    oldest: str  # older releases are not served
    newest: str  # newer releases are served, if they have the functions that the adapter needs

    def is_too_old(self, version: str) -> bool:
        return _minor(version) < _minor(self.oldest)

    def is_newer_than_tested(self, version: str) -> bool:
        return _minor(version) > _minor(self.newest)


FRAMEWORKS = {  # by the name of the client
    "triton": Framework("Triton", "triton", "3.4", "3.9"),
    "inductor": Framework("PyTorch", "torch", "2.11", "2.16"),
    "jax": Framework("JAX", "jax", "0.7", "0.11"),
}


def _minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
