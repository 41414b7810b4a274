"""Show what is stale in a project, for `inspect` with no argument or with a manifest."""

import os
from collections import Counter
from collections.abc import Sequence

from kcache.admin import advice
from kcache.admin.finder import Finder
from kcache.admin.missing_builds import MissingBuilds
from kcache.cli import entries, misses
from kcache.cli.output import Output
from kcache.clients.components import Components
from kcache.inputs import manifest
from kcache.model.reasons import State


def is_project(subject: str) -> bool:
    """Return whether `subject` is a manifest, or a folder that is written as a path."""
    is_folder = os.path.isdir(subject) and ("/" in subject or subject in (".", ".."))
    return is_folder or (subject.endswith(".toml") and os.path.isfile(subject))


def show(output: Output, components: Components, subject: str, arch: Sequence[str]) -> None:
    """Print the stale entries below the manifest's folder, and the manifest's missing builds.

    If `subject` is a folder, the manifest is the nearest one. With none, the project is the folder.
    """
    stores, clients, given = components.stores, components.clients, os.path.abspath(subject)
    path = manifest.nearest(given) if os.path.isdir(given) else given
    root = os.path.dirname(path) if path else given
    found = Finder(stores, clients).in_project(root, arch)
    stale = [each for each in found if each.state is State.STALE]
    builds = MissingBuilds(components.settings, stores, clients)
    shown = {each.row.key for each in stale}
    lacking = builds.of_manifest(path, arch) if path else []
    lacking = [x for x in lacking if not (x.miss.kind.is_staleness and x.miss.nearest in shown)]
    unused = advice.unused(stores, found)
    counts = Counter(each.state.value for each in found) + Counter(missing=len(lacking))
    output.result(
        entries=[entries.fields(each, False, False) for each in stale],
        misses=list(map(misses.fields, lacking)),
        project=root,
        counts={state: counts[state] for state in (*State, "missing")},
        unused=[each.row.key for each in unused],
    )
    for inspection in stale:
        entries.print_changes(output, inspection)
    entries.print_missing(output, lacking)
    listed = ", ".join(f"{number:,} {state}" for state, number in sorted(counts.items()))
    output.line(f"In {root}: {listed or 'nothing has been built'}; store: {stores.own.root}")
    if lacking or (path and stale):
        output.line("`kcache warm` builds what the manifest lists")
    entries.print_unused(output, unused)
