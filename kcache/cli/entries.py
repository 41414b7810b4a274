"""Show entries for `inspect`, as text or as JSON fields."""

import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from kcache.admin import advice
from kcache.admin.inspection import Inspection, header_tree
from kcache.admin.misses import Missed
from kcache.cli import list_
from kcache.cli.output import Output, one_line, timestamp, width
from kcache.model.entry import Entry
from kcache.model.reasons import State
from kcache.model.request import HASHED
from kcache.store.index import Row
from kcache.tools import binaries
from kcache.util import text, units
from kcache.util.caller import display_path
from kcache.util.errors import KcacheError


def print_texts(output: Output, found: list[Inspection], source: bool, log: bool) -> None:
    """Print the entries' sources, logs or both, equal texts only once. Raise if one is damaged."""
    texts: dict[str, str] = {}
    for inspection in found:
        if not (entry := inspection.entry):
            raise KcacheError(f"{inspection.row.key[:12]} is {inspection.note}")
        content = (_source(entry) if source else "") + (entry.log if log else "")
        if log or sys.stdout.isatty():  # only a piped source is written byte for byte
            content = text.printable(content)
        texts.setdefault(content, inspection.row.key)
    if not any(texts):
        output.note("kcache: it is empty")
    for content, key in texts.items():
        heading = f"==> {key[:12]} <==\n" if len(texts) > 1 else ""
        output.write(text.encode(heading + content))


def _source(entry: Entry) -> str:
    code = entry.inputs.request.source if entry.tool else entry.details.get("source", "")
    return "" if code.startswith(HASHED) and not entry.tool else code


def _resources(entry: Entry) -> list[binaries.Resources]:
    """Return each kernel's resource usage, under its name expression if it has one."""
    spelled = {lowered: name for name, lowered in entry.lowered_names.items()}
    # Leave out the dozens of kernels that a link brings in from libcudadevrt.a.
    own = [name for name in binaries.kernels(entry.binary) if "_cuda_device_runtime_" not in name]
    found = (binaries.resources(name, entry.report, entry.binary) for name in own or spelled)
    return [kernel._replace(name=spelled.get(kernel.name, kernel.name)) for kernel in found]


def _file_of(entry: Entry) -> str:
    context = entry.built.context
    return context.file or context.line or next(iter(context.files), "")


def _toolkit_headers(entry: Entry) -> int:
    return sum(not header.own for header in entry.inputs.includes.headers)


def fields(inspection: Inspection, source: bool, log: bool) -> dict[str, Any]:
    row, entry, state, changes, note, _ = inspection
    common = list_.fields(row) | {"state": state, "note": note or None}
    common["changes"] = [change._asdict() for change in changes]
    if entry is None:
        return common
    common |= {
        "host": entry.built.host,
        "compile_seconds": entry.built.seconds,
        "compiler": entry.compiler,
        "host_code": entry.is_host_code,
        "has_data": entry.has_data,
        "conditions": entry.conditions,
        "details": entry.details,
        "files": {name: len(data) for name, data in entry.files.items()},
    }
    if not entry.tool:
        return common
    request = entry.inputs.request
    return common | {
        "tool": entry.tool,
        "file": _file_of(entry) or None,
        "refused": entry.failed,
        "precompiled_header": entry.built.pch,
        "options": request.options,
        "name_expressions": entry.lowered_names,
        "headers": [{"path": path, "depth": depth} for depth, path in header_tree(entry)],
        "toolkit_headers": _toolkit_headers(entry),
        "kernels": [resources._asdict() for resources in _resources(entry)],
        **({"source": request.source} if source else {}),
        **({"log": entry.log} if log else {}),
    }


def print_changes(output: Output, inspection: Inspection) -> None:
    """Print an entry's state, and why it has that."""
    row, _, state, changes, note, *_ = inspection
    output.line(f"{state}  {row.key[:12]}  {row.arch}  {one_line(row.label)}", state)
    if note:
        output.field("  note" if state is State.FRESH else "  why", note)
    for change in changes:
        output.field("  why", str(change))
        if change.diff:
            output.diff(change.diff)


def print_missing(output: Output, lacking: Iterable[Missed]) -> None:
    for name, target, miss, *_ in lacking:
        output.field("missing", f"{name} for {target}: {miss.explanation}", status="missing")


def print_unused(output: Output, unused: Sequence[Inspection]) -> None:
    if unused:
        names = ", ".join(one_line(each.row.label, 30) for each in unused[:3])
        which = f"{units.count(len(unused), 'fresh entry')} ({names}{', ...' * (len(unused) > 3)})"
        output.field("note", f"No program is known to have used {which}. {advice.HOW_TO_USE}")


def print_one(output: Output, inspection: Inspection) -> None:
    print_changes(output, inspection)
    if entry := inspection.entry:
        (_print_compile if entry.tool else _print_artifact)(output, entry, inspection.row)


def _print_compile(output: Output, entry: Entry, row: Row) -> None:
    request = entry.inputs.request
    output.field("  from", display_path(_file_of(entry)) or "a string")
    _print_history(output, entry, row, "a compile error" if entry.failed else entry.emit)
    output.field("  options", " ".join(request.options) or "none")
    headers = [f"{'  ' * depth}{display_path(path)}" for depth, path in header_tree(entry)]
    headers += [f"{name} (in memory)" for name, _ in request.headers]
    if count := _toolkit_headers(entry):
        headers.append(f"{count} from the toolkit")
    for number, line in enumerate(headers):
        output.line(f"{'' if number else '  headers':<11}{line}")
    if entry.log.strip():
        output.field("  log", "the compiler had something to say; see --log")
    _print_kernels(output, _resources(entry))


def _print_history(output: Output, entry: Entry, row: Row, kind: str) -> None:
    built, took = entry.built, units.format_duration(entry.built.seconds)
    output.field("  built", f"{_when(built.time)} on {built.host}, in {took}")
    output.field("  used", f"{units.count(row.hits, 'hit')}, last {_when(row.last_used)}")
    output.field("  stored", f"{kind}, {units.format_size(row.size)}, in {row.store}")
    output.field("  compiler", entry.compiler)


def _print_artifact(output: Output, artifact: Entry, row: Row) -> None:
    kind = f"{artifact.emit} (host code)" if artifact.is_host_code else artifact.emit
    _print_history(output, artifact, row, kind)
    if artifact.has_data:
        output.field("  data", "it holds the program's arrays, and ships only with --with-data")
    if needs := [f"{k} {v}" for k, v in artifact.conditions.items() if not v.startswith(HASHED)]:
        output.field("  needs", ", ".join(needs))
    for name, value in artifact.details.items():
        if name not in ("source", "switches") and value and not value.startswith(HASHED):
            output.field(f"  {name}", value.replace("\n", ", "))
    output.field(
        "  files", ", ".join(islice(artifact.files, 20)) + ", ..." * (len(artifact.files) > 20)
    )


def _print_kernels(output: Output, kernels: list[binaries.Resources]) -> None:
    name_width = min(max([6, *(len(kernel.name) for kernel in kernels)]), width() - 45)
    rows = [("kernel", "registers", "shared", "stack", "spills")] if kernels else []
    for name, *numbers in kernels:
        registers, shared, stack, stores, loads = ("-" if n is None else str(n) for n in numbers)
        rows.append((one_line(name, name_width), registers, shared, stack, f"{stores}/{loads}"))
    for name, *cells in rows:
        output.line(f"  {name:<{name_width}}" + "".join(f"{cell:>10}" for cell in cells))


def _when(seconds: float) -> str:
    return f"{timestamp(seconds)[:19].replace('T', ' ')} UTC"
