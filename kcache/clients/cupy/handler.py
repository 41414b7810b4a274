"""What the patched CuPy hands to kcache, and what it gets back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from kcache.clients.fallback import Declined
from kcache.clients.nvrtc_calls import NvrtcCall
from kcache.model.request import Job


class NvccCall(NamedTuple):
    """What CuPy would run nvcc for."""

    source: str
    options: tuple[str, ...]
    capability: str  # such as 90
    emit: str
    is_separate: bool


class Compiled(NamedTuple):
    """What the compiler would hand back."""

    binary: bytes
    lowered_names: Mapping[str, str]
    log: str
    job: Job


class NotStored(Exception):
    """A module can't be made without a compile, and this was only a look."""


class Handler(Protocol):
    """What the patched CuPy asks, and tells, at each compile."""

    def declines(
        self, backend: str, jitify: bool, options: Sequence[str], lto: bool
    ) -> Declined | None:
        """The reason to leave a module to stock CuPy, if there is one."""

    def compile(self, call: NvrtcCall | NvccCall, only_if_known: bool) -> Compiled | Declined:
        """With `only_if_known`, raises NotStored for a request that has no entry at all."""

    def link(self, compiled: Compiled) -> bytes | None:
        """None to leave it to the driver."""

    def may_use_own_cache(self) -> bool:
        """Whether a kernel that release 0.1.0 left to CuPy may still come from CuPy's cache."""

    def may_do_without_nvrtc(self) -> bool: ...
    def bypassed(self, declined: Declined) -> None: ...
    def before_stock_compile(self, source: str, declined: Declined) -> None: ...
