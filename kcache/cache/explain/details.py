"""Explain the miss of a framework's job by the conditions, and the details of its key."""

from collections.abc import Iterator, Mapping

from kcache.cache.explain import comparison
from kcache.cache.explain.relatives import Relative
from kcache.model.entry import Entry, Head
from kcache.model.reasons import Change, Miss, Reason
from kcache.model.request import HASHED, Job
from kcache.util import diffs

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
    "signature": (Reason.OPTION, "other shapes or types"),
    "constants": (Reason.OPTION, "other constants"),
}
_OPTION = (Reason.OPTION, "other options")
# Why an entry with the right key and conditions was not used.
_REFUSALS = {
    "tuning": "a tuning that the program did not ask to keep needs a pin or a layer",
    "executable": "XLA can't load the stored executable",
}


def explain(relatives: list[Relative], job: Job) -> Miss:
    if not relatives:
        return Miss(Reason.NEW, Reason.NEW.value)
    now = _described(job.compiler.identity, job.request.arch, {**job.conditions, **job.details})

    compared = [(list(_changes(_of_entry(x.entry), now)), x.store, x.entry) for x in relatives]
    changes, store, nearest = min(compared, key=lambda x: (x[2].is_old, len(x[0])))
    if not changes:
        return _unchanged(job, nearest)._replace(nearest=nearest.key)
    explanation, layer = comparison.summary(changes), ""
    if store.is_layer and all(each.kind in (Reason.TARGET, Reason.COMPILER) for each in changes):
        layer = f"the layer {store.root} has {job.name}, but here {explanation}"
    differing = _differing(_of_entry(nearest), now)
    cause = " and ".join(dict.fromkeys(_MEANINGS.get(name, _OPTION)[1] for name in differing))
    return Miss(changes[0].kind, explanation, 0, cause, tuple(changes), nearest.key, layer)


def between(old: Head, new: Head) -> list[Change]:
    """List how the conditions and the details of two of a framework's entries differ."""
    return list(_changes(_of_entry(old), _of_entry(new)))


def _of_entry(entry: Head) -> dict[str, str]:
    return _described(entry.compiler, entry.arch, {**entry.conditions, **entry.details})


def _unchanged(job: Job, nearest: Entry) -> Miss:
    """Return why a job has missed, although nothing that is known of `nearest` differs."""
    if nearest.request_digest != job.request.digest:
        return Miss(Reason.NEW, "new: its key differs in other ways")
    if nearest.is_old:
        from kcache.store.old_formats import faults

        return faults.MISS
    return Miss(Reason.NEW, f"new: {_REFUSALS.get(nearest.emit, 'its guards reject these inputs')}")


def _described(compiler: str, arch: str, facts: dict[str, str]) -> dict[str, str]:
    switches = dict(line.partition("=")[::2] for line in facts.get("switches", "").splitlines())
    plain = {k: v for k, v in facts.items() if k not in ("switches", "command", "content")}
    return {"version": compiler.partition(" ")[2], "target": arch, **plain, **switches}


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
