"""For `warm --from-store`: turn entries into kernel specs for other targets and compilers."""

import os
import time
from collections import Counter

from kcache import tools
from kcache.admin import queries
from kcache.admin.inspection import unknown_tool
from kcache.cache.lookup import Stores
from kcache.inputs.kernel import KernelSpec
from kcache.model import targets
from kcache.model.client import FindProfile
from kcache.model.entry import Entry
from kcache.model.request import COMMAND, IncludeContext
from kcache.store.files import DIGEST
from kcache.store.index import Filter, matching
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError, UntrustedError
from kcache.util.logs import DeploymentWarnings


def specs(
    stores: Stores,
    find_profile: FindProfile,
    pattern: str | None,
    used_within: float | str | None,
    deployment: DeploymentWarnings,
) -> list[KernelSpec]:
    """Return a spec for each entry that matches `pattern`, with the folders of its last use.

    `used_within`, in seconds or as in "30d", leaves out entries that were last used before then.
    Entries that can't be built again here are left out with a warning to `deployment`, which
    `--strict` fails on. Raise KcacheError if no entry is left.
    """
    where = matching(pattern)
    if used_within is not None:
        age = units.parse_duration(used_within) if isinstance(used_within, str) else used_within
        where &= Filter("last_used >= ?", (time.time() - age,))
    found, skipped = [], Counter[str]()
    rows = queries.select(stores, where, "used", None)
    for row in (row for row in rows if row.rebuildable):
        try:
            entry = stores.read(stores.by_root[row.store], row.address)
            # Skip the entries of a link's add-input steps, which are built along with the link.
            # A command is built only from its recording.
            if entry and entry.emit != targets.ADDED and entry.tool != COMMAND:
                found.append(_spec(entry, row.context or entry.built.context, stores, find_profile))
        except _Skipped as reason:
            skipped[str(reason)] += 1
        except UntrustedError:
            skipped["no trusted release lists it"] += 1
        except (DamagedError, OSError):
            skipped["damaged; run `kcache verify --repair`"] += 1
    for why, number in skipped.items():
        deployment.leave_out(f"leaving out {units.count(number, 'entry')}: {why}")
    if not found:
        raise KcacheError(f"the store has no such entry to build; {queries.LIST_HINT}")
    return found


class _Skipped(Exception):
    """An entry can't be built again here, so `specs` leaves it out and warns with this message."""


def _spec(
    entry: Entry, context: IncludeContext, stores: Stores, find_profile: FindProfile
) -> KernelSpec:
    if entry.tool not in tools.TOOLS:
        raise _Skipped(unknown_tool(entry))
    request = entry.inputs.request
    context = find_profile(entry.tool, context.library).moved_here(context)
    if gone := _missing_folder(entry, context):
        raise _Skipped(f"{gone} can't be seen from here")
    parts = []
    for name, digest, output in entry.built.parts:
        stored = (stores.read(store, at) for store in stores for at in store.candidates(digest))
        part = next(filter(None, stored), None) if DIGEST.fullmatch(digest) else None
        if part is None:
            raise _Skipped("a part of a link is gone")
        parts.append((name, _spec(part, part.built.context, stores, find_profile), output))
    return KernelSpec(
        request.source,
        context,
        entry.name,
        request.options,
        request.name_expressions,
        dict(request.headers),
        None if request.emit == "cubin" else request.emit,
        default_options=False,  # the request's options already include the defaults
        default_folders=False,
        own_target=targets.fixed_target(request.arch),
        tool=entry.tool,
        verdict=entry.verdict,
        recorded_target=request.arch,
        binaries=dict(request.binaries),
        parts=tuple(parts),
    )


def _missing_folder(entry: Entry, context: IncludeContext) -> str:
    """Return a source or include folder of the user's that does not exist here, or "" if all do.

    Also return "" if all of the user's headers that the entry read still exist.
    """
    source_folder = [os.path.dirname(context.file)] if context.file else []
    gone = [path for path in (*context.own_folders, *source_folder) if not os.path.isdir(path)]
    were_read = [copy.path for copy in entry.inputs.copies.values()]
    return gone[0] if gone and not all(map(os.path.exists, were_read)) else ""
