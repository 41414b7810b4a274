"""The names of a store's counters, which usage logs add to and `stats` shows."""

import re
from collections.abc import Mapping

from kcache.model.request import DEFAULT_CLIENT

HITS = "hits"
SECONDS_SAVED = "seconds saved"
SECONDS_LOST = "seconds lost"  # the part of the saved time that was spent compiling after all
SECONDS_COMPILING = "seconds compiling"
PROGRAM_USES, COMMAND_USES = "uses by programs", "uses by commands"  # such as `build` and `warm`
ADVISED = "advised"  # `warm` has said how programs come to use the store
MISS = "miss: "  # a prefix, followed by the reason
BYPASS = "bypass: "
CAUSE = "uncacheable: "  # followed by the cause; these add up to the bypasses for `options`
DETAIL = "detail: "  # followed by CLIENT/WHAT IS COUNTED/ORIGIN OR REASON
SPECULATIVE_BUILT, SPECULATIVE_USED = "guesses built", "guesses used"


def of_client(client: str, counted: str, detail: str) -> dict[str, int]:
    client = DEFAULT_CLIENT if client.lower() == DEFAULT_CLIENT else client
    return {f"{DETAIL}{client}/{counted}/{detail}": 1}


def counts_starting(counters: Mapping[str, float], prefix: str) -> dict[str, int]:
    """Return the counters whose names start with `prefix`, by the rest of their names."""
    return {k.removeprefix(prefix): int(n) for k, n in counters.items() if k.startswith(prefix)}


def counts_by_client(counters: Mapping[str, float]) -> dict[str, dict[str, int]]:
    """Return {client: {"hits": n, "misses": n, "bypassed": n}} for the clients with any count."""
    return {
        client: {counted: sum(parts.values()) for counted, parts in counts.items()}
        for client, counts in breakdown(counters).items()
    }


def breakdown(counters: Mapping[str, float]) -> dict[str, dict[str, dict[str, int]]]:
    """Return `counts_by_client`, with each count split up by the hits' origin or by the reason."""
    found: dict[str, dict[str, dict[str, int]]] = {}
    for name, number in sorted(counts_starting(counters, DETAIL).items()):
        if match := re.fullmatch("(.*)/(hits|misses|bypassed)/(.*)", name):
            counts = found.setdefault(match[1], {"hits": {}, "misses": {}, "bypassed": {}})
            counts[match[2]][match[3]] = number
    return found
