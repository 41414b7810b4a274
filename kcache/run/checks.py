"""What `kcache run` is asked to check, and the checks that it makes before the command starts."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from kcache.settings import Settings
from kcache.store import health
from kcache.util import text
from kcache.util.errors import KcacheError


class Checks(NamedTuple):
    """The flags of `kcache run` that say what to record, restore and check, but for --frozen."""

    record: str | None = None
    audit: bool = False
    strict: bool = False
    report: str | None = None
    allow: Sequence[str] = ()
    pin: str | None = None
    folders: Sequence[str] = ()

    def needs_proof(self, settings: Settings) -> bool:
        """Return whether the run is recorded, audited or frozen, and so must use kcache."""
        return self.record is not None or self.audit or settings.frozen

    def needs_every_process(self, settings: Settings) -> bool:
        """Return whether it matters that each of the run's processes is heard."""
        return self.audit or self.record is not None or (self.strict and settings.frozen)

    def needs_supervision(self, settings: Settings) -> bool:
        """Return whether `kcache run` has work to do when the command ends."""
        may_fail_on_a_layer = self.strict and bool(settings.layers)
        return self.needs_proof(settings) or self.report is not None or may_fail_on_a_layer


def before_the_start(settings: Settings, checks: Checks) -> None:
    """Warn of unusable layers and unsafe stores. With --strict, raise KcacheError for a layer."""
    layers = [layer for layer in dict.fromkeys(settings.layers) if layer != settings.dir]
    warnings = list(filter(None, map(health.layer_fault, layers)))
    if warnings and checks.strict:
        raise KcacheError(f"{warnings[0]}, so the command was not started")
    warnings += health.ownership_warnings([settings.dir, *layers])
    if checks.allow and not (checks.audit or checks.strict):
        warnings.append("--allow has no effect without --audit or --strict")
    for warning in warnings if settings.log != "error" else ():
        with suppress(OSError, AttributeError):  # stderr is full or closed
            sys.stderr.write(f"kcache: warning: {text.printable(warning)}\n")
            sys.stderr.flush()
