"""A compiler's log, for a caller in another place than the one that it was written in."""

import re

from kcache.model.request import Site
from kcache.tools.includes import folder_of


def relocated(log: str, built: Site, here: Site) -> str:
    """With `here`'s paths for `built`'s. Its folders may be relative, as a caller wrote them."""
    if not log:
        return log
    folders = [(folder_of(built.origin), folder_of(here.origin))]
    if len(built.search) == len(here.search):
        pairs = reversed(list(zip(built.search, here.search, strict=True)))
        folders += [(old, old if old in here.search else new) for old, new in pairs]
    moves = {f"{old}/": new if new[-1:] in ("", "/") else f"{new}/" for old, new in folders}
    moves |= dict.fromkeys((built.origin, built.shown_origin), here.shown_origin)
    if built.line:
        moves[built.line] = here.line or here.shown_origin
    elif here.line:
        moves[built.shown_origin] = here.line
    paths = "|".join(
        re.escape(old) + ("" if old.endswith("/") else r'(?=[(")\s]|$)')
        for old in sorted(moves, key=len, reverse=True)
    )
    # A path starts a message or follows "of". Anywhere else it is a quoted line of the source.
    return re.sub(f'(?m)(?:^|(?<= of )|(?<= of "))(?:{paths})', lambda m: moves[m[0]], log)
