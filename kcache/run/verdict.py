"""Decide whether a command that has succeeded under `kcache run` earns a failure or a warning."""

import shlex
from collections.abc import Container, Sequence
from typing import NamedTuple

from kcache.folders.libraries import LIBRARIES
from kcache.inputs.recording import schema
from kcache.inputs.recording.journal import Journal
from kcache.inputs.recording.schema import Record
from kcache.ipc import run_state
from kcache.model.client_table import CLIENTS
from kcache.model.request import COMMANDS, DEFAULT_CLIENT, FOLDER
from kcache.run import environment, summary, unheard
from kcache.run.checks import Checks
from kcache.run.run_log import RunLog
from kcache.settings import Settings
from kcache.store.files import Store
from kcache.util import libraries, units

_NEVER_CACHED = ("nvcc", "ptxas", "driver", COMMANDS)  # the clients whose bypasses only warn


class Verdict(NamedTuple):
    """At most one of these is set."""

    failure: str = ""
    warning: str = ""


def judge(
    log: RunLog,
    events: Sequence[run_state.Event],
    journalled: Sequence[Record],
    checks: Checks,
    settings: Settings,
) -> Verdict:
    """Return the first failure or warning that applies. With --strict, a warning is a failure.

    `events` are those of `log`. `journalled` are the journal's records of an audit's misses. They
    also come from processes that can't reach `log`, as on another machine.
    """
    allow, store = checks.allow, f"--cache-dir {shlex.quote(settings.dir)}"
    all_misses = summary.of_kind(events, "miss")
    missed = [x for x in all_misses if not summary.is_allowed(allow, x["name"], x["client"])]
    records = [
        record
        for record in journalled
        if not summary.is_allowed(
            allow, record.get("name", ""), record.get("client", DEFAULT_CLIENT)
        )
    ]
    # Compiles that kcache can't cache, and frameworks that it can't serve, fail only with --strict.
    uncached = [x for x in missed if x["bypass"] and x["client"] in _NEVER_CACHED]
    missed = [x for x in missed if not (x["bypass"] and x["client"] in _NEVER_CACHED)]
    records = [x for x in records if schema.is_kernel(x) or x.get("client") not in _NEVER_CACHED]
    uncovered = [
        event
        for event in summary.of_kind(events, "uncovered")
        if not (event["by_choice"] or summary.is_allowed(allow, "", event["client"]))
    ]
    silent = [
        process
        for process in unheard.in_events(events)
        if not any(summary.is_allowed(allow, name, "") for name in process.names)
    ]
    failure = warning = ""
    if checks.audit and (records or missed):
        failure = _audit_failure(records, missed, settings, store)
    elif checks.strict and (layer := next((x["layer"] for x in missed if x["layer"]), "")):
        failure = layer  # of which the program has warned
    elif not checks.needs_proof(settings):
        pass
    elif log.has(run_state.LOST_A_RECORD):
        failure = "some kernels could not be written to the recording"
    elif log.has(run_state.LOST_A_CALL):
        warning = (
            "a compile may have gone by that was not seen, since a process could not be hooked or"
            " could not reach the proxy; `kcache doctor` in its environment may say why"
        )
        failure = warning if checks.audit else ""
    elif silent:
        warning = f"{silent[0]}; `--allow {shlex.quote(silent[0].names[-1])}` accepts that"
        failure = "" if log.has(run_state.USED_KCACHE) else warning
    elif checks.audit and uncached:
        name, client = uncached[0]["name"], uncached[0]["client"]
        name, client = name.rsplit("@", 1) if client == COMMANDS else (name, client)
        warning = (
            f"{client} compiled {name}, which kcache can't cache; `--allow {client}` accepts that"
            + _folder_advice([client] * (client == "driver"))
        )
    elif uncovered and (checks.audit or checks.strict):
        client, why = uncovered[0]["client"], uncovered[0]["why"]
        warning = f"{client}'s compiles were not seen: {why}; `--allow {client}` accepts that"
        warning += _folder_advice([client])
        failure = "" if log.has(run_state.USED_KCACHE) else warning
    elif not log.has(run_state.USED_KCACHE):
        failure = (
            "no process used CuPy, NVRTC or a framework through kcache, so nothing was"
            f" {'recorded' if checks.record else 'checked'}."
            " For CuPy, its Python needs kcache installed, PYTHONPATH passed on, and no -I, -E or"
            ' -S. Other programs need LD_PRELOAD and KCACHE_RUN_* passed on, and clients = "all".'
            + _folder_advice(summary.not_covered(events)).replace("; to", " To")
        )
    elif any(event["frozen"] for event in missed):
        warning = (
            "a kernel missed while frozen, and the program carried on;"
            f" see `kcache inspect --misses {store}`"
        )
    elif log.has(run_state.LEFT_OUT_A_RECORD) and checks.strict:  # the program has warned of it
        failure = "some kernels are not in the recording"
    elif checks.audit and "native" in settings.enabled_clients and not environment.can_preload():
        warning = "only Python programs were watched; `kcache doctor` says why"
    if checks.strict or failure:
        return Verdict(failure or warning)
    return Verdict(warning=warning)


def coverage(events: Sequence[run_state.Event], settings: Settings) -> str:
    """Return what an audit has watched, and what the program has used beyond that."""
    left_out = summary.not_covered(events)
    watched = [name for name in settings.enabled_clients if name not in left_out]
    if not libraries.path("hook"):
        watched = [name for name in watched if name not in ("native", COMMANDS)]
    said = f"watched: {', '.join(CLIENTS[name].watches for name in watched) or 'nothing'}"
    others = ", ".join(f"{name} ({why})" for name, why in left_out.items())
    return f"{said}; not covered: {others}{_folder_advice(left_out)}" if others else said


def _folder_advice(subjects: Container[str]) -> str:
    """Return how to ship the caches of those libraries or clients that `--folder` knows."""
    names = [name for name, x in LIBRARIES.items() if name in subjects or x.title in subjects]
    flags = " ".join(f"--folder {name}" for name in names)
    return f"; to ship what it compiles, record with `{flags}`" if names else ""


def _audit_failure(
    records: Sequence[Record], missed: Sequence[run_state.Event], settings: Settings, store: str
) -> str:
    if not records:
        example = missed[0]["name"]
        return (
            f"kernels such as {example} were missing, but are not in the journal of {settings.dir}"
        )
    failure = f"{units.count(len(records), 'kernel')} missed, and had to be compiled."
    if grown := [x.get("name", "") for x in records if x.get("client") == FOLDER]:
        failure += f" Record again with `--folder {shlex.quote(grown[0])}`."
    if any("artifact" in record for record in records):
        failure += " What `warm` can't build gets into a release by a run with --record."
    if not any("source" in record for record in records):
        return failure
    paths = " ".join(map(shlex.quote, Journal(Store(settings.dir)).paths()))
    return f"{failure} To build the journal in this store or another: `kcache warm {paths} {store}`"
