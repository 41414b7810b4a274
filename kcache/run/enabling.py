"""For `enable` and `disable`: the .pth file that has an environment's Pythons load kcache."""

import os
import site
import sysconfig
from contextlib import suppress
from importlib import metadata

from kcache.ipc import run_state
from kcache.model.client_table import watched_imports
from kcache.model.findings import Finding, Health
from kcache.util import filesystem
from kcache.util.errors import KcacheError

_NAME = "kcache-enabled.pth"
# The line does nothing once kcache's folder is gone.
_CONTENT = (
    "# Written by `kcache enable`, and removed by `kcache disable`.\n"
    "import os, sys; os.path.isfile({file!a}) and"
    " (sys.path.insert(0, {folder!a}), {start}, sys.path.remove({folder!a}))\n"
)


def path() -> str:
    """Return the file's path: beside kcache if that is installed for one user alone."""
    user = site.ENABLE_USER_SITE and site.getusersitepackages()
    is_users = user and run_state.SITE.startswith(f"{user}/")
    return f"{user if is_users else sysconfig.get_path('purelib')}/{_NAME}"


def _content() -> bytes:
    file = f"{run_state.SITE}/_kcache_startup.py"
    start = f"__import__('_kcache_startup').start({watched_imports()!r})"
    return _CONTENT.format(file=file, folder=run_state.SITE, start=start).encode()


def is_enabled() -> bool:
    with suppress(OSError), open(path(), "rb") as file:
        return file.read() == _content()
    return False


def enable() -> None:
    try:
        with filesystem.replacing(path()) as file:
            file.write(_content())
        os.chmod(path(), 0o644)  # every user of the environment must be able to read it
    except OSError as error:
        raise _cannot_change(error) from None
    _list_for_uninstalling(True)


def disable() -> None:
    try:
        if os.path.lexists(path()):
            os.unlink(path())
    except OSError as error:
        raise _cannot_change(error) from None
    _list_for_uninstalling(False)


def _cannot_change(error: OSError) -> KcacheError:
    remedy = "run this as the environment's owner, or use `kcache run -- COMMAND`"
    return KcacheError(f"can't change {path()}: {error.strerror}; {remedy}")


def _list_for_uninstalling(is_listed: bool) -> None:
    """Add the file to kcache's RECORD, or take it out. pip and uv remove the files listed there."""
    folder, row = os.path.dirname(path()), f"{_NAME},,".encode()
    for distribution in metadata.distributions(name="kcache", path=[folder]):
        for record in (x for x in distribution.files or () if x.name == "RECORD"):
            with suppress(OSError):  # it is then left behind, and does nothing
                rows = [line for line in record.read_binary().splitlines() if line != row]
                with filesystem.replacing(str(record.locate())) as file:
                    file.writelines(line + b"\n" for line in rows + [row] * is_listed)


def finding() -> Finding:
    if is_enabled():
        return Finding("enabled", Health.OK, f"yes, by {path()}")
    if os.path.lexists(path()):
        detail = f"no: {path()} is from another installation"
        return Finding("enabled", Health.NOTE, detail, "run `kcache enable` again")
    return Finding("enabled", Health.OK, "no, so programs need `kcache run`; see `kcache enable`")
