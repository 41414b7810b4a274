"""For `warm --from-store`: the store's own requests, as recipes for other targets and compilers."""

import os
import time
from collections import Counter

from kcache.admin import queries
from kcache.admin.inspection import unknown_tool
from kcache.cache.lookup import Stores
from kcache.inputs.kernel import Recipe
from kcache.model import targets
from kcache.model.client import FindProfile
from kcache.model.entry import Entry
from kcache.model.request import Site
from kcache.store.files import DIGEST
from kcache.store.index import Filter, matching
from kcache.tools import tool
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError
from kcache.util.logs import Gaps


def recipes(
    stores: Stores,
    find_profile: FindProfile,
    pattern: str | None,
    used_within: float | str | None,
    gaps: Gaps,
) -> list[Recipe]:
    """Each is for the place where its entry was last used."""
    where = matching(pattern)
    if used_within is not None:
        age = units.parse_duration(used_within) if isinstance(used_within, str) else used_within
        where &= Filter("last_used >= ?", (time.time() - age,))
    found, skipped = [], Counter[str]()
    for row in queries.select(stores, where, "used", None):
        try:
            entry = stores.by_root[row.store].read(row.address)
            if entry and entry.emit != targets.ADDED:  # a link's steps come with the link
                found.append(_recipe(entry, row.site or entry.built.site, stores, find_profile))
        except _Skipped as reason:
            skipped[str(reason)] += 1
        except (DamagedError, OSError):
            skipped["damaged; run `kcache verify --repair`"] += 1
    for why, number in skipped.items():
        gaps.warn(f"leaving out {units.count(number, 'entry')}: {why}")
    if not found:
        raise KcacheError("the store has no such entry to build; `kcache list` shows what there is")
    return found


class _Skipped(Exception):
    """An entry can't be built again here."""


def _recipe(entry: Entry, site: Site, stores: Stores, find_profile: FindProfile) -> Recipe:
    if not tool.exists(entry.tool):
        raise _Skipped(unknown_tool(entry))
    request, site = entry.inputs.request, find_profile(entry.tool, site.library).moved_here(site)
    if gone := _unseen(entry, site):
        raise _Skipped(f"{gone} can't be seen from here")
    parts = []
    for name, digest, output in entry.built.parts:
        made = (store.read(address) for store in stores for address in store.candidates(digest))
        if not (part := DIGEST.fullmatch(digest) and next(filter(None, made), None)):
            raise _Skipped("a part of a link is gone")
        parts.append((name, _recipe(part, part.built.site, stores, find_profile), output))
    return Recipe(
        request.source,
        site,
        entry.name,
        request.options,
        request.name_expressions,
        dict(request.headers),
        None if request.emit == "cubin" else request.emit,
        default_options=False,  # they are among the rest
        default_folders=False,
        own_target=targets.own(request.arch),
        tool=entry.tool,
        verdict=entry.verdict,
        asked_for=request.arch,
        binaries=dict(request.binaries),
        parts=tuple(parts),
    )


def _unseen(entry: Entry, site: Site) -> str:
    """A folder of the user's that is gone, along with a header that the entry has read."""
    folders = [*site.own_folders, *[os.path.dirname(site.file)] * bool(site.file)]
    gone = [folder for folder in folders if not os.path.isdir(folder)]
    were_read = [copy.path for copy in entry.inputs.copies.values()]
    return gone[0] if gone and not all(map(os.path.exists, were_read)) else ""
