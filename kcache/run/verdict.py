"""Decide whether a command that has succeeded under `kcache run` earns a failure or a warning."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from kcache.inputs.recording.journal import Journal
from kcache.inputs.recording.schema import Record
from kcache.ipc import run_state
from kcache.model.request import DEFAULT_CLIENT
from kcache.run import environment, summary
from kcache.run.checks import Checks
from kcache.settings import Settings
from kcache.store.files import Store
from kcache.util import units


class Verdict(NamedTuple):
    """At most one of these is set."""

    failure: str = ""
    warning: str = ""


def judge(
    log: run_state.RunLog, journalled: Sequence[Record], checks: Checks, settings: Settings
) -> Verdict:
    """Return the first failure or warning that applies. With --strict, a warning is a failure.

    `journalled` are the journal's records of an audit's misses. They also come from processes that
    can't reach `log`, as on another machine.
    """
    allow, store = checks.allow, f"--cache-dir {shlex.quote(settings.dir)}"
    events = summary.of_kind(log.events(), "miss")
    missed = [x for x in events if not summary.is_allowed(allow, x["name"], x["client"])]
    records = [
        record
        for record in journalled
        if not summary.is_allowed(
            allow, record.get("name", ""), record.get("client", DEFAULT_CLIENT)
        )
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
    elif not log.has(run_state.USED_KCACHE):
        failure = (
            "no process used CuPy or NVRTC through kcache, so nothing was"
            f" {'recorded' if checks.record else 'checked'}."
            " For CuPy, its Python needs kcache installed, PYTHONPATH passed on, and no -I, -E or"
            ' -S. Other programs need LD_PRELOAD and KCACHE_RUN_* passed on, and clients = "all".'
        )
    elif any(event["frozen"] for event in missed):
        warning = (
            "a kernel missed while frozen, and the program carried on;"
            f" see `kcache inspect --misses {store}`"
        )
    elif log.has(run_state.LEFT_OUT_A_RECORD) and checks.strict:  # the program has warned of it
        failure = "some kernels are not in the recording"
    elif checks.audit and settings.clients == "all" and not environment.can_preload():
        warning = "only Python programs were watched; `kcache doctor` says why"
    if checks.strict or failure:
        return Verdict(failure or warning)
    return Verdict(warning=warning)


def _audit_failure(
    records: Sequence[Record], missed: Sequence[run_state.Event], settings: Settings, store: str
) -> str:
    if not records:
        example = missed[0]["name"]
        return (
            f"kernels such as {example} were missing, but are not in the journal of {settings.dir}"
        )
    failure = f"{units.count(len(records), 'kernel')} missed, and had to be compiled."
    if not any("source" in record for record in records):
        return failure
    paths = " ".join(map(shlex.quote, Journal(Store(settings.dir)).paths()))
    return f"{failure} To build the journal in this store or another: `kcache warm {paths} {store}`"
