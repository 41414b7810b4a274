"""What every client owes its program: kcache never fails it, and never compiles behind its back."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from kcache.cache.resolver import Engine
from kcache.ipc import run_state
from kcache.model.reasons import Bypass, Miss, Reason
from kcache.util import signals
from kcache.util.errors import (
    Cancelled,
    Cause,
    FrozenMissError,
    KcacheError,
    RefusedError,
    Uncacheable,
    UsageError,
)

log = logging.getLogger("kcache")

T = TypeVar("T")


class Declined(NamedTuple):
    """A compile that kcache does not answer."""

    reason: Bypass
    detail: str = ""
    cause: Cause | None = None  # if the reason is `options`

    @classmethod
    def of(cls, error: UsageError) -> "Declined":
        cause = error.cause if isinstance(error, Uncacheable) else Cause.OPTION
        return cls(Bypass.OPTIONS, str(error), cause)


class Fallback:
    """Decides when a compile is left to the program's own compiler, and accounts for it."""

    def __init__(self, engine: Engine, client_name: str) -> None:
        self._engine = engine
        self._client = client_name
        run_state.leave_mark(run_state.USED_KCACHE)

    def attempt(self, work: Callable[[], T]) -> T | Declined:
        """Only the compiler's refusal and a frozen miss get through as errors."""
        return signals.shielded(partial(self._attempt, work))

    def _attempt(self, work: Callable[[], T]) -> T | Declined:
        try:
            return work()
        except FrozenMissError:
            run_state.leave_mark(run_state.MISSED_WHILE_FROZEN)
            raise
        except (RefusedError, Cancelled):
            raise
        except UsageError as error:  # the compiler's own words are what the program expects
            log.debug("left to %s: %s", self._client, error)
            return Declined.of(error)
        except Exception as error:
            problem = str(error) if isinstance(error, KcacheError) else f"kcache failed: {error!r}"
            self._engine.warnings.once(f"{problem}; {self._client} will compile by itself", "own")
            return Declined(Bypass.OWN_FAILURE)

    def count(self, declined: Declined) -> None:
        """For each kernel that kcache does not serve, even if the client has it cached."""
        log.debug("left to %s: %s", self._client, declined.reason)
        self._engine.stores.ledger.bypassed(declined.reason, self._client, declined.cause)

    def permit(self, kernel: str, declined: Declined) -> None:
        """Call this before the client compiles by itself. It raises if the cache is frozen."""
        witness, client = self._engine.witness, self._client
        cause = f"{client} compiles it by itself ({declined.reason})"
        detail = f": {declined.detail}" if declined.detail else ""
        miss = Miss(Reason.BYPASS, f"left to {client}{detail}", cause=cause)
        signals.shielded(partial(witness.missed_for_good, kernel, miss))
        if self._engine.is_frozen:
            run_state.leave_mark(run_state.MISSED_WHILE_FROZEN)
            raise FrozenMissError(
                f"kcache is frozen, and {client} would compile {kernel} by itself"
                f" ({declined.reason}){detail}. kcache can't warm it;"
                f" ship {client}'s own cache for it, or run unfrozen."
            )
        if witness.is_recording:
            self._engine.warnings.once(f"{kernel} is not recorded: {cause}{detail}", cause + detail)
            run_state.leave_mark(run_state.LEFT_OUT_A_RECORD)
