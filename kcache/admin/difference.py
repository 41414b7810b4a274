"""For `diff`: what one release adds, drops and changes against another."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kcache.admin import shipping
from kcache.cache.explain import causes, entries
from kcache.cache.lookup import Stores
from kcache.model.entry import Entry, Head, Inputs
from kcache.model.reasons import Change
from kcache.settings import Settings
from kcache.store import bundle, pins
from kcache.util.errors import DamagedError, KcacheError, UntrustedError

_MOST_COMPARED = 24  # how many earlier variants of a kernel a new one is compared with


class Compared(NamedTuple):
    """An entry without its files, since each would keep a descriptor open."""

    key: str
    size: int
    head: Head
    inputs: Inputs

    @classmethod
    def of(cls, entry: Entry) -> "Compared":
        return cls(entry.key, entry.file.size, entry.head, entry.inputs)


class Changed(NamedTuple):
    """An entry, the one that it replaces, and how they differ."""

    new: Compared
    old: Compared
    changes: list[Change]


class Difference(NamedTuple):
    """The result of `between`. Each list is in order of name."""

    added: list[Compared]
    removed: list[Compared]
    changed: list[Changed]
    same: int


class Contents(NamedTuple):
    """The keys of a release, and a function that yields at least the entries with some of them."""

    keys: frozenset[str]
    read: Callable[[Container[str]], Iterator[Entry]]


def between(settings: Settings, stores: Stores, first: str, second: str) -> Difference:
    """Compare two pins, bundles or releases of the remote, and store nothing.

    Raise KcacheError unless both can be read.
    """
    with _naming(first):
        before = _contents(settings, stores, first)
    with _naming(second):
        after = _contents(settings, stores, second)
        wanted = after.keys - before.keys
        added = [Compared.of(entry) for entry in after.read(wanted) if entry.key in wanted]
    removed, unchanged = [], set()
    with _naming(first):
        for entry in before.read(before.keys):
            if entry.key in after.keys:
                unchanged.add(_kernel(entry))
            else:
                removed.append(Compared.of(entry))
    return _paired(added, removed, unchanged)._replace(same=len(before.keys & after.keys))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (DamagedError, UntrustedError) as error:
        raise KcacheError(f"can't compare {name!r}: {error}") from None


def _contents(settings: Settings, stores: Stores, name: str) -> Contents:
    """Return the pin of that name, or else the bundle at that path, or else a remote release."""
    is_pinned = any(name in pins.read_all(store) for store in stores)
    if not is_pinned and (bundle.is_bundle(name) or name.endswith(".kcache")):

        def read_bundle(_: object = None) -> Iterator[Entry]:
            with open(name, "rb") as stream:
                yield from bundle.read(stream).files

        return Contents(frozenset(entry.key for entry in read_bundle()), read_bundle)
    if is_pinned or not settings.remote:
        chosen = shipping.Selection(stores, None, (), name)
        return Contents(stores.pin(name).keys, lambda _: iter(chosen))
    transfer = shipping.connect(settings)
    stores.trust.check(release := transfer.release(name))

    def download(keys: Container[str]) -> Iterator[Entry]:
        files = {k: v for k, v in release.files.items() if k.rpartition("/")[2] in keys}
        return transfer.files(release._replace(files=files), stores.own)

    return Contents(release.keys, download)


def _kernel(head: Head) -> tuple[str, ...]:
    """Return what two builds of one kernel share, whatever has changed in its inputs."""
    return head.name, head.arch, head.emit, head.tool, head.built.context.client


def _paired(
    added: list[Compared], removed: list[Compared], unchanged: Container[object]
) -> Difference:
    """Match each added entry with the removed one that it replaces, the surest matches first.

    Other defines make another variant, unless the kernel has only one in each release. `unchanged`
    are the kernels that have an entry in both.
    """
    counts = [Counter(_kernel(each.head) for each in side) for side in (added, removed)]

    def if_only_variant(each: Compared) -> object:
        kernel = _kernel(each.head)
        return (kernel not in unchanged and counts[0][kernel] == counts[1][kernel] == 1) or each.key

    likenesses: list[Callable[[Compared], object]] = [
        lambda each: each.head.request_digest,
        lambda each: (each.head.defines, each.head.source_digest),
        lambda each: each.head.defines,
        if_only_variant,
    ]
    new, old = (
        {x.key: x for x in sorted(side, key=lambda x: (_kernel(x.head), x.head.defines, x.key))}
        for side in (added, removed)
    )
    changed = []
    for likeness in likenesses:
        alike = defaultdict(list)
        for each in old.values():
            alike[_kernel(each.head), likeness(each)].append(each)
        for each in list(new.values()):
            if candidates := alike[_kernel(each.head), likeness(each)]:
                candidates.remove(nearest := _nearest(each, candidates[:_MOST_COMPARED]))
                found = entries.changes(nearest.head, nearest.inputs, each.head, each.inputs)
                changed.append(Changed(new.pop(each.key), old.pop(nearest.key), found))
    changed.sort(key=lambda each: (_kernel(each.new.head), each.new.head.defines))
    return Difference(list(new.values()), list(old.values()), changed, 0)


def _nearest(new: Compared, candidates: list[Compared]) -> Compared:
    def distance(old: Compared) -> tuple[int, int]:
        then, now = old.inputs.request, new.inputs.request
        options = len({*then.options} ^ {*now.options})
        return options, causes.differing_words(then.source, now.source).total()

    return min(candidates, key=distance)
