"""Conditions: the facts about a caller's include context that an entry's result depends on.

Most kernels can't tell how their caller spelled a path, so their entries have no conditions, and
hit after a move. Where a spelling shows in the result, the entry stores it among its lookups.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence

from kcache.model.entry import Includes, Lookup
from kcache.model.request import NO_FOLDER, IncludeContext
from kcache.util import text

# A prefix for the kind of a condition whose path shows only in messages or private symbols. Such a
# condition applies only to programs that call a compiler themselves. CuPy, `build` and `load` share
# entries among files and strings, so they accept the path of the first build.
SHOWN = "shown "

# The ways in which code can get a file's path, and the pieces from which `##` could paste one of
# those macros. Code may compute with a path, and then no trace of it is left in the binary.
FILE_MACROS = (
    r"__(BASE_)?FILE__|__builtin_FILE|source_location|FILE_*\s*##|##\s*FILE"
    r"|\b(__(F|FI|FIL|FILE_?|BASE_?)?|(_?FIL|IL|L)?E__)\b"
)


def _spelled(context: IncludeContext, folders: Iterable[str]) -> str:
    return "\n".join(map(context.spelled, folders))


# By kind of condition. Entries store these names; "site" stands for all of a context's folders.
_FACTS: dict[str, Callable[[IncludeContext], str]] = {
    "site": lambda c: "\n".join(((c.file or c.name).rpartition("/")[0], c.cwd, *c.search)),
    "name": lambda c: os.path.basename(c.origin),
    "called": lambda c: c.file_macro,  # what `__FILE__` is in the source
    "source name": lambda c: c.display_name,  # `__BASE_FILE__`, and how its neighbours are spelled
    "own folders": lambda c: _spelled(c, (f for f in c.own_folders if f not in c.packages)),
    "package folders": lambda c: _spelled(c, c.packages),
    "files": lambda c: "\n".join((*c.search, *dict(c.spellings).values())),  # of a link
    "working directory": lambda c: c.spelled_from or c.cwd,
    "renamed": lambda c: str(c.is_renamed),
    "has folders": lambda c: str(bool(c.search)),
}


def fact(kind: str, context: IncludeContext) -> str:
    """Return the context's value for a kind of condition, such as its file name for "name"."""
    return _FACTS[kind.removeprefix(SHOWN)](context)


def kinds_for_file_macros(texts: Sequence[str], has_headers: bool) -> tuple[str, ...]:
    """Return the kinds of condition that a compile needs if these texts ask for a file's path."""
    if not any(re.search(FILE_MACROS, each) for each in texts):
        return ()
    if has_headers:
        return ("called", "source name", "own folders")
    return ("called", "source name") if any("__BASE" in each for each in texts) else ("called",)


def added(includes: Includes, kinds: Iterable[str], context: IncludeContext) -> Includes:
    """Return the includes plus a condition of each kind, with its value in `context`."""
    for kind in dict.fromkeys(kinds):
        includes = includes.with_condition(kind, text.from_path(fact(kind, context)))
    return includes


def of(includes: Includes) -> tuple[Lookup, ...]:
    """Return the conditions among the lookups."""
    return tuple(x for x in includes.lookups if x.kind.removeprefix(SHOWN) in _FACTS)


def holds(condition: Lookup, context: IncludeContext) -> bool:
    if condition.kind.startswith(SHOWN) and not context.is_native:
        return True
    # Stock CuPy gives a string a random temporary name, so any name will do.
    is_nameless = context.origin.startswith(NO_FOLDER) and not context.is_native
    name_kinds = ("source name",) if context.line else ("source name", "called")
    if is_nameless and condition.kind in name_kinds:
        return True
    return text.to_path(condition.spelling) == fact(condition.kind, context)
