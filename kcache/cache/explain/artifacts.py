"""Explain an artifact's miss by what differs from the nearest artifact of the same name."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from kcache.cache.explain import comparison, rejections
from kcache.cache.lookup import Stores
from kcache.model.artifact import HASHED, Artifact, ArtifactRequest, key_ending
from kcache.model.reasons import Change, Miss, Reason
from kcache.store.files import Store
from kcache.store.index import Index, equal
from kcache.util import diffs
from kcache.util.errors import DamagedError

_RELATIVES = 32  # how many earlier artifacts are compared, from each store
_LONGEST_SHOWN = 200

# The reason and the cause for each detail or condition that may differ. Any other is an option.
_MEANINGS = {
    "version": (Reason.COMPILER, "another version of the framework"),
    "target": (Reason.TARGET, "another GPU"),
    "GPU": (Reason.TARGET, "another GPU"),
    "CPU": (Reason.TARGET, "another host"),
    "instructions": (Reason.TARGET, "another host"),
    "platform": (Reason.TARGET, "another host"),
    "glibc": (Reason.TARGET, "another host"),
    "Python": (Reason.TARGET, "another host"),
    "source": (Reason.SOURCE, "a changed source"),
    "first line": (Reason.SOURCE, "a changed source"),
    "callees": (Reason.SOURCE, "a changed source"),
    "signature": (Reason.OPTION, "another signature"),
    "constants": (Reason.OPTION, "other constants"),
}
_OPTION = (Reason.OPTION, "other options")


def explain_miss(stores: Stores, request: ArtifactRequest, conditions: Mapping[str, str]) -> Miss:
    ending, relatives = key_ending(request, conditions), []
    for store in stores:
        same_key, rejection = rejections.examine(
            stores, store.artifacts, request.digest, lambda key: key.endswith(ending)
        )
        if rejection:
            return rejection
        relatives += [(store, each) for each in same_key]
    relatives = relatives or [(store, each) for store in stores for each in _named(store, request)]
    now = _described(request, conditions)
    compared = [
        (list(_changes(_described(each.request, each.conditions), now)), store, each)
        for store, each in relatives
    ]
    if not compared:
        return Miss(Reason.NEW, Reason.NEW.value)
    changes, store, nearest = min(compared, key=lambda found: len(found[0]))
    if not changes:
        same_key_too = nearest.request_digest == request.digest
        what = "its guards reject these inputs" if same_key_too else "its key differs in other ways"
        return Miss(Reason.NEW, f"new: {what}", nearest=nearest.key)
    explanation, layer = comparison.summary(changes), ""
    if store.is_layer and all(each.kind in (Reason.TARGET, Reason.COMPILER) for each in changes):
        layer = f"the layer {store.root} has {request.name}, but here {explanation}"
    differing = _differing(_described(nearest.request, nearest.conditions), now)
    cause = " and ".join(dict.fromkeys(_MEANINGS.get(name, _OPTION)[1] for name in differing))
    return Miss(changes[0].kind, explanation, 0, cause, tuple(changes), nearest.key, layer)


def _named(store: Store, request: ArtifactRequest) -> Iterator[Artifact]:
    where = equal("name", request.name) & equal("emit", request.kind.value)
    with Index(store.artifacts, read_only=True) as index:
        rows = [*index.rows(where & equal("defines", request.defines), "built", True, _RELATIVES)]
        rows = rows or [*index.rows(where, "built", True, _RELATIVES)]
    for row in rows:
        with suppress(OSError, DamagedError):
            if (
                found := store.artifacts.read(row.address)
            ) and found.request.client == request.client:
                yield found


def _described(request: ArtifactRequest, conditions: Mapping[str, str]) -> dict[str, str]:
    return {"version": request.version, "target": request.arch, **conditions, **request.details}


def _differing(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the names of the details that differ.

    A hash may cover other details too, so hashes are left out if any other detail differs.
    """
    names = [name for name in now if then.get(name, now[name]) != now[name]]
    return [name for name in names if not now[name].startswith(HASHED)] or names


def _changes(then: Mapping[str, str], now: Mapping[str, str]) -> Iterator[Change]:
    for name in _differing(then, now):
        old, new, kind = then[name], now[name], _MEANINGS.get(name, _OPTION)[0]
        subject = "text" if name == "source" else name
        if new.startswith(HASHED):
            yield Change(kind, subject, "changed")
        elif "\n" in old + new or len(old + new) > _LONGEST_SHOWN:
            yield Change(kind, subject, "changed", diffs.unified(name, old, new))
        else:
            yield Change(kind, f"{name} {new}".removeprefix(f"{kind} "), f"was {old or 'none'}")
