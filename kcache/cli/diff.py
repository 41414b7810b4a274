from typing import Annotated, Any

from typer import Argument

from kcache.admin import difference
from kcache.admin.difference import Compared
from kcache.cli import shared
from kcache.cli.output import Output, kind_tag, one_line, tool_tag


def command(
    old: Annotated[str, Argument(metavar="OLD", hidden=True, autocompletion=shared.complete_pin)],
    new: Annotated[str, Argument(metavar="NEW", hidden=True, autocompletion=shared.complete_pin)],
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Show what one release adds, drops and changes, and why.

    OLD and NEW are each a pin, or else a bundle, or else a release of the remote.
    """
    output, components = Output(as_json, quiet), shared.assemble(cache_dir)
    added, removed, changed, same = difference.between(
        components.settings, components.stores, old, new
    )
    for verb, group in (("added", added), ("removed", removed)):
        for each in group:
            _print(output, verb, each)
    for entry, _, changes in changed:
        _print(output, "changed", entry)
        for change in changes:
            output.field("  why", str(change))
            if change.diff:
                output.diff(change.diff)
    counts = f"{len(added):,} added, {len(removed):,} removed, {len(changed):,} changed"
    output.line(f"From {one_line(old)} to {one_line(new)}: {counts}, {same:,} the same")
    output.result(
        added=list(map(_fields, added)),
        removed=list(map(_fields, removed)),
        changed=[
            _fields(entry) | {"was": was.key, "changes": [each._asdict() for each in changes]}
            for entry, was, changes in changed
        ],
        same=same,
    )


def _print(output: Output, verb: str, entry: Compared) -> None:
    head = entry.head
    tag = tool_tag(head.tool) if head.tool else kind_tag(head.built.context.client, head.emit)
    label = one_line(f"{head.name} {head.defines}".rstrip())
    output.line(f"{verb:<8} {entry.key[:12]}  {head.arch}  {label}{tag}")


def _fields(entry: Compared) -> dict[str, Any]:
    head, context = entry.head, entry.head.built.context
    plain = {name: getattr(head, name) for name in ("name", "defines", "arch", "emit", "compiler")}
    return {
        "key": entry.key,
        **plain,
        "size": entry.size,
        "tool": context.tool,
        "client": context.client,
    }
