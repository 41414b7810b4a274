"""Explain an artifact's miss by what differs from the nearest one of the same function."""

from collections.abc import Iterator, Mapping

from kcache.cache.explain import comparison, rejections
from kcache.cache.lookup import Stores
from kcache.model.artifact import HASHED, Artifact, ArtifactRequest, Kind, key_ending
from kcache.model.reasons import Change, Miss, Reason
from kcache.store.files import Store
from kcache.store.index import Index, equal
from kcache.util import diffs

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
    "threads": (Reason.TARGET, "another host"),
    "source": (Reason.SOURCE, "a changed source"),
    "first line": (Reason.SOURCE, "a changed source"),
    "callees": (Reason.SOURCE, "a changed source"),
    "signature": (Reason.OPTION, "another signature"),
    "constants": (Reason.OPTION, "other constants"),
}
_OPTION = (Reason.OPTION, "other options")
# Why an artifact with the right key and conditions was not used.
_REFUSALS = {
    Kind.TUNING: "a tuning that the program did not ask to keep needs a pin or a layer",
    Kind.EXECUTABLE: "XLA can't load the stored executable",
}
LEGACY_MISS = Miss(
    Reason.COMPILER,
    "an earlier kcache stored it, and it can't be shown to be right; record the program again",
    cause="an earlier kcache",
)


def explain_miss(stores: Stores, request: ArtifactRequest, conditions: Mapping[str, str]) -> Miss:
    ending, relatives = key_ending(request, conditions), []
    for store in stores:
        _, rejection = rejections.examine(
            stores, store.artifacts, request.digest, lambda key: key.endswith(ending)
        )
        if rejection:
            return rejection
        same_key = store.artifacts.heads(store.artifacts.candidates(request.digest))
        relatives += [(store, each) for each in same_key]
    relatives = relatives or [(s, each) for s in stores for each in _of_the_function(s, request)]
    now = _described(request, conditions)
    compared = [
        (list(_changes(_described(each.request, each.conditions), now)), store, each)
        for store, each in relatives
    ]
    if not compared:
        return Miss(Reason.NEW, Reason.NEW.value)
    changes, store, nearest = min(compared, key=lambda x: (x[2].is_legacy, len(x[0])))
    if not changes:
        return _unchanged(request, nearest)._replace(nearest=nearest.key)
    explanation, layer = comparison.summary(changes), ""
    if store.is_layer and all(each.kind in (Reason.TARGET, Reason.COMPILER) for each in changes):
        layer = f"the layer {store.root} has {request.name}, but here {explanation}"
    differing = _differing(_described(nearest.request, nearest.conditions), now)
    cause = " and ".join(dict.fromkeys(_MEANINGS.get(name, _OPTION)[1] for name in differing))
    return Miss(changes[0].kind, explanation, 0, cause, tuple(changes), nearest.key, layer)


def _unchanged(request: ArtifactRequest, nearest: Artifact) -> Miss:
    """Return why a request has missed, although nothing that is known of `nearest` differs."""
    if nearest.request_digest != request.digest:
        return Miss(Reason.NEW, "new: its key differs in other ways")
    if nearest.is_legacy:
        return LEGACY_MISS
    return Miss(Reason.NEW, f"new: {_REFUSALS.get(request.kind, 'its guards reject these inputs')}")


def _of_the_function(store: Store, request: ArtifactRequest) -> Iterator[Artifact]:
    """Yield the heads of the newest artifacts that were made from the request's function."""
    where = equal("name", request.name) & equal("emit", request.kind.value)
    with Index(store.artifacts, read_only=True) as index:
        rows = [*index.rows(where & equal("defines", request.defines), "built", True, _RELATIVES)]
    function = (request.client, request.details.get("function"))
    for each in store.artifacts.heads(row.address for row in rows):
        if (each.request.client, each.request.details.get("function")) == function:
            yield each


def _described(request: ArtifactRequest, conditions: Mapping[str, str]) -> dict[str, str]:
    details = dict(request.details)
    switches = (line.partition("=")[::2] for line in details.pop("switches", "").splitlines())
    facts = {"version": request.version, "target": request.arch, **conditions}
    return facts | details | dict(switches)


def _differing(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the names of the details that differ.

    A hash may cover other details too, so hashes are left out if any other detail differs. A hash
    is never compared with plain text.
    """
    names = [name for name in now if then.get(name, now[name]) != now[name]]
    names = [x for x in names if now[x].startswith(HASHED) == then[x].startswith(HASHED)]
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
