"""Add up the events of a run's log.

Each event has a `kind`, and these fields:

    hit        client, origin, seconds      `seconds` is the compile time that it saved
    miss       client, name, reason, seconds, frozen, layer, bypass
    compiled   seconds                      the time of an artifact, which is known after its miss
    bypass     client                       a call that was left to the client
    lost       seconds                      saved time that was spent after all
    uncovered  client, why, by_choice, pid  a framework that kcache does not serve in this run
    data       client                       it has built the program's arrays into a result
    imported   folder                       a library that `--folder` knows by this name
    shipped    folder                       one whose folder the run has recorded or restored

A miss has `frozen` if compiling was forbidden, `bypass` if the client compiled by itself, and a
warning in `layer` if a layer should have had the kernel. uncached.py reads the kinds `compiling`
and `loaded`, unheard.py `heard` and `unheard`, and cache/opened_files.py `opened`.
"""

import fnmatch
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kcache.folders.libraries import LIBRARIES
from kcache.ipc.run_state import Event
from kcache.model.request import COMMANDS
from kcache.run import uncached


def is_allowed(patterns: Sequence[str], name: str, client: str) -> bool:
    """Return whether a pattern matches the client, or the name with or without @CALLER.

    A command's name ends in its compiler, which a pattern may name too.
    """
    words = (name, name.partition("@")[0], client, name.rpartition("@")[2] * (client == COMMANDS))
    return any(
        word == glob or fnmatch.fnmatchcase(word, glob) for glob in patterns for word in words
    )


def of_kind(events: Sequence[Event], kind: str) -> list[Event]:
    return [event for event in events if event["kind"] == kind]


def not_covered(events: Sequence[Event]) -> dict[str, str]:
    """Return why kcache has not served each framework that the run has used, if any."""
    found = {event["client"]: event["why"] for event in of_kind(events, "uncovered")}
    imported = (LIBRARIES[event["folder"]].title for event in of_kind(events, "imported"))
    shipped = {LIBRARIES[event["folder"]].title for event in of_kind(events, "shipped")}
    unseen = (x for x in (*uncached.unseen_compilers(events), *imported) if x not in shipped)
    return found | dict.fromkeys(unseen, "it compiles unseen")


def report(events: Sequence[Event]) -> dict[str, Any]:
    """Return the fields of `run --report`."""
    hits, missed = of_kind(events, "hit"), of_kind(events, "miss")
    counted = {
        "hits": hits,
        "misses": [event for event in missed if not event["bypass"]],
        "bypassed": of_kind(events, "bypass"),
    }
    clients: dict[str, dict[str, int]] = {}
    for kind, group in counted.items():
        for event in group:
            clients.setdefault(event["client"], dict.fromkeys(counted, 0))[kind] += 1
    return {kind: len(group) for kind, group in counted.items()} | {
        "hits_by_origin": Counter(event["origin"] for event in hits),
        "clients": clients,
        "missed": [{key: event[key] for key in ("name", "client", "reason")} for event in missed],
        "not_covered": not_covered(events),
        "compile_seconds": round(_seconds(missed) + _seconds(of_kind(events, "compiled")), 3),
        "seconds_saved": max(0, round(_seconds(hits) - _seconds(of_kind(events, "lost")), 3)),
    }


def _seconds(events: Sequence[Event]) -> float:
    return float(sum(event["seconds"] for event in events))
