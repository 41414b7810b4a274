"""The path in a source's leading `#line`, which is taken out of its request and put back later."""

import re

from kcache.model.request import Site

_LEADING_LINE = re.compile(
    r'[ \t\n]*#[ \t]*line[ \t]+([1-9][0-9]{0,8})[ \t]+"((?:[^"\\\n]|\\.)++)"[ \t]*\n'
)
_INCLUDES_ITSELF = re.compile(r"include\w*[\s(]*__FILE__")


def without_line_path(source: str) -> tuple[str, str]:
    """The source less the path in its leading `#line`, and that path."""
    if not (match := _LEADING_LINE.match(source)) or _includes_itself(source):
        return source, ""
    number, rest = int(match[1]), source[match.end() :]
    return (rest if number == 1 else f"#line {number}\n{rest}"), match[2]


def line_directive(site: Site) -> str:
    """Return what to put before a source, to give it back the path that was taken out."""
    return f'#line 1 "{site.line}"\n' if site.is_renamed else ""


def _includes_itself(source: str) -> bool:
    return "__FILE__" in source and bool(_INCLUDES_ITSELF.search(source))
