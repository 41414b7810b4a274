"""What every client owes its program: kcache never fails it, and never compiles behind its back."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from kcache.cache.resolver import Resolver
from kcache.ipc import run_state
from kcache.model.reasons import BypassReason, Miss, Reason
from kcache.util import signals
from kcache.util.errors import (
    Cancelled,
    Cause,
    FrozenMissError,
    KcacheError,
    SourceError,
    Uncacheable,
    UsageError,
)

log = logging.getLogger("kcache")

T = TypeVar("T")


class Bypass(NamedTuple):
    """A compile that kcache does not answer."""

    reason: BypassReason
    detail: str = ""
    cause: Cause | None = None  # if the reason is `options`

    @classmethod
    def of(cls, error: UsageError) -> "Bypass":
        cause = error.cause if isinstance(error, Uncacheable) else Cause.OPTION
        return cls(BypassReason.OPTIONS, str(error), cause)


class Fallback:
    """Decides when a compile is left to the program's own compiler, and accounts for it."""

    def __init__(self, resolver: Resolver, client_name: str) -> None:
        self._resolver = resolver
        self._client = client_name
        run_state.set_flag(run_state.USED_KCACHE)

    def attempt(self, work: Callable[[], T]) -> T | Bypass:
        """Only the compiler's refusal and a frozen miss get through as errors."""
        return signals.shielded(partial(self._attempt, work))

    def _attempt(self, work: Callable[[], T]) -> T | Bypass:
        try:
            return work()
        except FrozenMissError:
            run_state.set_flag(run_state.MISSED_WHILE_FROZEN)
            raise
        except (SourceError, Cancelled):
            raise
        except UsageError as error:  # the compiler's own words are what the program expects
            log.debug("left to %s: %s", self._client, error)
            return Bypass.of(error)
        except Exception as error:
            problem = str(error) if isinstance(error, KcacheError) else f"kcache failed: {error!r}"
            self._resolver.warnings.once(f"{problem}; {self._client} will compile by itself", "own")
            return Bypass(BypassReason.OWN_FAILURE)

    def count(self, bypass: Bypass) -> None:
        """For each kernel that kcache does not serve, even if the client has it cached."""
        log.debug("left to %s: %s", self._client, bypass.reason)
        self._resolver.stores.usage_log.bypassed(bypass.reason, self._client, bypass.cause)

    def permit(self, kernel: str, bypass: Bypass) -> None:
        """Call this before the client compiles by itself. It raises if the cache is frozen."""
        reporter, client = self._resolver.reporter, self._client
        cause = f"{client} compiles it by itself ({bypass.reason})"
        detail = f": {bypass.detail}" if bypass.detail else ""
        miss = Miss(Reason.BYPASS, f"left to {client}{detail}", cause=cause)
        signals.shielded(partial(reporter.missed_for_good, kernel, miss))
        if self._resolver.is_frozen:
            run_state.set_flag(run_state.MISSED_WHILE_FROZEN)
            raise FrozenMissError(
                f"kcache is frozen, and {client} would compile {kernel} by itself"
                f" ({bypass.reason}){detail}. kcache can't warm it;"
                f" ship {client}'s own cache for it, or run unfrozen."
            )
        if reporter.is_recording:
            self._resolver.warnings.once(
                f"{kernel} is not recorded: {cause}{detail}", cause + detail
            )
            run_state.set_flag(run_state.LEFT_OUT_A_RECORD)
