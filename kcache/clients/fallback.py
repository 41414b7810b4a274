"""Fall back to the program's own compiler whenever kcache can't answer a call."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kcache.clients.components import Components
from kcache.model.reasons import Bypass, BypassReason
from kcache.util import signals
from kcache.util.errors import Cancelled, FrozenMissError, KcacheError, SourceError, UsageError
from kcache.util.logs import log

T = TypeVar("T")


class Fallback:
    """Turns kcache's own failures into bypasses, so that the client compiles, and reports them."""

    def __init__(self, components: Components, client_name: str) -> None:
        self._reporter = components.reporter
        self._is_frozen = components.settings.frozen
        self._client = client_name
        self._reporter.client_started()

    def attempt(self, work: Callable[[], T]) -> T | Bypass:
        """Return the result of `work`, or a Bypass if it raises.

        SourceError (the compiler rejected the kernel), FrozenMissError and Cancelled are not
        caught.
        """
        return signals.shielded(partial(self._attempt, work))

    def _attempt(self, work: Callable[[], T]) -> T | Bypass:
        try:
            return work()
        except (FrozenMissError, SourceError, Cancelled):
            raise
        except UsageError as error:  # the program expects the real compiler's message for it
            log.debug("left to %s: %s", self._client, error)
            return Bypass.of(error)
        except Exception as error:
            problem = str(error) if isinstance(error, KcacheError) else f"kcache failed: {error!r}"
            self._reporter.warnings.once(f"{problem}; {self._client} will compile by itself", "own")
            return Bypass(BypassReason.OWN_FAILURE)

    def count(self, bypass: Bypass) -> None:
        """Count a bypass in the statistics, whether or not the client then has to compile."""
        log.debug("left to %s: %s", self._client, bypass.reason)
        self._reporter.bypassed(self._client, bypass)

    def permit(self, kernel: str, bypass: Bypass) -> None:
        """Tell the journal and `kcache run` that the client has to compile `kernel` by itself.

        Then, if the cache is frozen, raise FrozenMissError.
        """
        client = self._client
        signals.shielded(partial(self._reporter.compiled_by_client, client, kernel, bypass))
        if self._is_frozen:
            detail = f": {bypass.detail}" if bypass.detail else ""
            raise FrozenMissError(
                f"kcache is frozen, and {client} would compile {kernel} by itself"
                f" ({bypass.reason}){detail}. kcache can't warm it;"
                f" ship {client}'s own cache for it, or run unfrozen."
            )
