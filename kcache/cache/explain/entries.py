"""List the ways in which one stored entry differs from another, with no file of this machine."""

from collections.abc import Iterator
from itertools import islice

from kcache.cache.explain import causes, comparison, details
from kcache.model.entry import Copy, Head, Inputs
from kcache.model.reasons import Change, Reason
from kcache.model.request import Compiler, Job
from kcache.util.caller import display_path
from kcache.util.diffs import unified


def changes(old: Head, then: Inputs, new: Head, now: Inputs) -> list[Change]:
    """Return how `new`, with the inputs `now`, differs from `old`. The list is never empty."""
    if not new.tool:
        files = (x._replace(kind=Reason.SOURCE) for x in _header_changes(then, now))  # of a folder
        found = [*details.between(old, new), *islice(files, comparison.MOST_TRACED_CHANGES)]
        return found or [Change(Reason.NEW, new.name, "is another variant")]
    context = new.built.context
    job = Job(now.request, context, new.name, Compiler(new.tool, "", new.compiler))
    found = list(comparison.request_changes(then.request, job, diffs=True))
    if old.compiler != new.compiler:
        found.append(comparison.compiler_change(old.compiler, job.compiler))
    named = {change.input for change in found}  # a command's source is among its headers too
    headers = (change for change in _header_changes(then, now) if change.input not in named)
    found += islice(headers, comparison.MOST_TRACED_CHANGES)
    found += causes.upgrades(old.built.context.versions, context.versions)
    other = Change(Reason.HEADER, "searches", "found the same files in other ways")
    return found or list(_fact_changes(then, now)) or [other]


def _header_changes(then: Inputs, now: Inputs) -> Iterator[Change]:
    """Yield the headers that differ, the user's first."""
    before, after = _headers(then), _headers(now)
    either = before | after
    for name in sorted(either, key=lambda name: not either[name][1]):
        (old_digest, old), (new_digest, new) = (x.get(name, (None, None)) for x in (before, after))
        shown = display_path(copy.path) if (copy := new or old) else name[0]
        if old_digest is None or new_digest is None:
            yield Change(Reason.HEADER, shown, "added" if old_digest is None else "removed")
        elif old_digest != new_digest:
            diff = unified(shown, old.text, new.text) if old and new else ""
            yield Change(Reason.HEADER, shown, "changed", diff)


def _headers(inputs: Inputs) -> dict[tuple[str, int], tuple[str, Copy | None]]:
    """Return each header's digest and copy, by its name and by how many earlier ones share that."""
    found: dict[tuple[str, int], tuple[str, Copy | None]] = {}
    for number, header in enumerate(inputs.includes.headers):
        rank = next(n for n in range(number + 1) if (header.name, n) not in found)
        found[header.name, rank] = header.digest, inputs.copies.get(number)
    return found


def _fact_changes(then: Inputs, now: Inputs) -> Iterator[Change]:
    """Yield the lookups that record another value for a subject, such as a command's variable."""
    before, after = _facts(then), _facts(now)
    differing = (fact for fact in before if after.get(fact, before[fact]) != before[fact])
    for kind, subject in islice(differing, comparison.MOST_TRACED_CHANGES):
        yield Change(Reason.OPTION, f"{kind} {subject}".rstrip(), "changed")


def _facts(inputs: Inputs) -> dict[tuple[str, str], str]:
    parted = ((x.kind, *x.spelling.partition("\n")) for x in inputs.includes.lookups)
    return {(kind, subject): value for kind, subject, has_value, value in parted if has_value}
