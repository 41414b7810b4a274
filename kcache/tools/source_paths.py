"""Paths that a compile shows but that are not inputs: in a leading `#line`, and in the log.

Both are taken out of a request and put back for each caller, so that a moved project still hits.
"""

import re

from kcache.model.request import IncludeContext
from kcache.tools.includes.headers import folder_of

_LEADING_LINE = r'[ \t\n]*#[ \t]*line[ \t]+([1-9][0-9]{0,8})[ \t]+"((?:[^"\\\n]|\\.)++)"[ \t]*\n'
_INCLUDES_ITSELF = r"include\w*[\s(]*__FILE__"


def without_line_path(source: str) -> tuple[str, str]:
    """Take the path out of a leading `#line N "path"`. Return the new source and the path.

    Line numbers are preserved. Return `(source, "")` if there is no such directive, or if the
    source needs the path to find itself, as in `#include __FILE__`.
    """
    if not (match := re.match(_LEADING_LINE, source)) or _includes_itself(source):
        return source, ""
    number, rest = int(match[1]), source[match.end() :]
    return (rest if number == 1 else f"#line {number}\n{rest}"), match[2]


def line_directive(context: IncludeContext) -> str:
    """Return the `#line` that restores the path that `without_line_path` took out.

    Return "" if there was none, or if the source is compiled under that name anyway.
    """
    return f'#line 1 "{context.line}"\n' if context.is_renamed else ""


def _includes_itself(source: str) -> bool:
    return "__FILE__" in source and bool(re.search(_INCLUDES_ITSELF, source))


def relocated(log: str, built: IncludeContext, here: IncludeContext) -> str:
    """Return a stored log with the paths that the current caller would see in it.

    `built` is the context of the stored compile, and `here` is the caller's. The source's name, its
    folder and the -I folders are replaced, each spelled as the caller wrote it.
    """
    if not log or _spellings(built) == _spellings(here):
        return log
    folders = [(folder_of(built.origin), _folder_as_shown(here))]
    folders.append((folder_of(built.display_name), _folder_as_shown(here)))
    if len(built.search) == len(here.search):
        for old, new in reversed(list(zip(built.search, here.search, strict=True))):
            folders.append((built.spelled(old), here.spelled(old if old in here.search else new)))
    moves = {_with_slash(old): _with_slash(new) for old, new in folders if old}
    moves |= dict.fromkeys((built.origin, built.display_name, built.file_macro), here.file_macro)
    paths = "|".join(
        re.escape(old) + ("" if old.endswith("/") else r'(?=[(")\s]|$)')
        for old in sorted(moves, key=len, reverse=True)
    )

    def moved(match: re.Match[str]) -> str:
        # The log's last line has the name that the compiler was given, whatever a #line says.
        return match[1] + here.display_name if match[1] else moves[match[0]]

    # Replace a path only at the start of a line or after "of". Anywhere else it is part of a source
    # line that the log quotes.
    return re.sub(f'(?m)(?:(compilation of ")|^|(?<= of )|(?<= of "))(?:{paths})', moved, log)


def _spellings(context: IncludeContext) -> tuple[str, ...]:
    """Return the source's names and the -I folders, in each form that a log may show.

    The first name may be absolute where `display_name` is short, as old releases compiled it.
    """
    name = context.spelled(context.origin)
    return (name, context.display_name, context.file_macro, *map(context.spelled, context.search))


def _folder_as_shown(context: IncludeContext) -> str:
    return folder_of(context.spelled(context.origin))


def _with_slash(folder: str) -> str:
    return folder if folder[-1:] in ("", "/") else f"{folder}/"
