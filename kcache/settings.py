"""Settings: an argument or flag, then the environment, then the config file, then the default."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kcache.model.client_table import CLIENTS
from kcache.util import caller, text
from kcache.util.errors import UsageError, suggestion

REMOTES = "oci://HOST/REPOSITORY, file:///folder, or s3://, gs:// or az:// and bucket/prefix"

_REPOSITORY = r"oci://([A-Za-z0-9.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?(/[a-z0-9]+([._-]+[a-z0-9]+)*)+"
_CREDENTIALS = {"s3": "AWS_*", "gs": "GOOGLE_*", "az": "AZURE_*"}  # by the scheme of a remote


class Settings(NamedTuple):
    """All settings, parsed and validated. docs/commands.md says what each means."""

    dir: str
    arch: tuple[str, ...]
    max_size: int
    auto_prune: bool
    frozen: bool
    layers: tuple[str, ...]
    remote: str
    remote_timeout: float
    trusted_keys: tuple[str, ...]
    timeout: float
    pch: bool
    header_cache_size: int
    look_ahead: bool
    clients: str  # "all", or names joined by commas
    max_leases: int
    log: str
    origins: Mapping[str, str]  # each value's source: "argument", a variable, a path or "default"

    @property
    def enabled_clients(self) -> tuple[str, ...]:
        return tuple(CLIENTS if self.clients == "all" else self.clients.split(","))

    @property
    def has_a_registry(self) -> bool:
        """Whether the remote is a container registry, which holds only whole releases."""
        return self.remote.startswith("oci://")

    @property
    def lookup_remote(self) -> str:
        """The remote that a lookup asks, or "" if there is none."""
        return "" if self.has_a_registry else self.remote

    def as_variables(self) -> dict[str, str]:
        """Return the variables that give another process the same stores, with absolute paths."""
        values = {
            "KCACHE_DIR": self.dir,
            "KCACHE_LAYERS": os.pathsep.join(self.layers),
            "KCACHE_REMOTE": self.remote if self.origins["remote"] == "argument" else "",
            "KCACHE_TRUSTED_KEYS": os.pathsep.join(self.trusted_keys),
            "KCACHE_FROZEN": "1" if self.frozen else "",
        }
        return {name: value for name, value in values.items() if value}


def cache_folder() -> str:
    """Return kcache's folder in the user's cache, or "" for a user with no home folder."""
    import platformdirs  # which a program below `kcache run` does without

    with suppress(RuntimeError):  # no HOME and no passwd entry, as in many containers
        return platformdirs.user_cache_dir("kcache")
    return ""


def config_file() -> str:
    """Return the config file's path, or "" for a user with no home folder."""
    import platformdirs

    with suppress(RuntimeError):
        return f"{platformdirs.user_config_dir('kcache')}/config.toml"
    return ""


def load(*, skips_file: bool = False, **arguments: object) -> Settings:
    """Read and validate all settings, or raise UsageError.

    An argument that is None, or a variable that is empty, counts as not given. So does the config
    file, with `skips_file`.
    """
    folders = (os.environ.get("XDG_CONFIG_HOME", "").strip(), os.path.expanduser("~/.config"))
    may_exist = any(os.path.exists(f"{folder}/kcache/config.toml") for folder in folders)
    path = config_file() if may_exist and not skips_file else ""
    file = text.read_toml(path) if os.path.exists(path) else {}
    for key in file.keys() - _SETTINGS.keys():
        raise UsageError(f"{path}: unknown setting {key!r}; {suggestion(key, _SETTINGS)}")
    values: dict[str, Any] = {}
    origins = {}
    for name, (parse, default) in _SETTINGS.items():
        variable = f"KCACHE_{name.upper()}"
        candidates = [
            ("argument", arguments.get(name)),
            (variable, os.environ.get(variable) or None),
            (path, file.get(name)),
            ("default", default),
        ]
        origin, value = next((origin, value) for origin, value in candidates if value is not None)
        try:
            base = os.path.dirname(path) if origin == path else ""
            values[name] = default if origin == "default" else parse(value, base)
        except UsageError as error:
            where = {"argument": name, path: f"{path}: {name}"}.get(origin, origin)
            raise UsageError(f"{where}: {error}") from None
        origins[name] = origin
    if origins["dir"] == "default":
        from kcache.util import filesystem

        folder = cache_folder() or filesystem.private_folder(filesystem.temporary_parent())
        values["dir"] = folder or "/dev/null/kcache-store"  # can't exist, so nothing is stored
    return Settings(**values, origins=origins)


def _folder(value: Any, base: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageError(f"{value!r} is not a path")
    path = os.path.expanduser(value)
    return text.absolute(path, base or ("/" if path.startswith("/") else caller.cwd()))


def _folders(value: Any, base: str) -> tuple[str, ...]:
    paths = value if isinstance(value, list | tuple) else str(value).split(os.pathsep)
    return tuple(_folder(path, base) for path in paths if path)


def _key_files(value: Any, base: str) -> tuple[str, ...]:
    files = _folders(value, base)
    if value and not files:  # as from "$UNSET:$ALSO_UNSET", which must not turn the check off
        raise UsageError(f"{value!r} names no file")
    return files


def _targets(value: Any, _: str) -> tuple[str, ...]:
    from kcache.model import targets

    return targets.parse(value if isinstance(value, list | tuple) else str(value))


def _size(value: Any, _: str) -> int:
    from kcache.util import units

    return units.parse_size(str(value))


def _switch(value: Any, _: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise UsageError(f"{value!r} is neither on (1, true) nor off (0, false)")
    return word in ("1", "true", "yes", "on")


def _seconds(value: Any, _: str) -> float:
    from kcache.util import units

    spelled = str(value).strip()
    seconds = units.parse_duration(f"{spelled}s" if spelled[-1:].isdigit() else spelled)
    if not 0 < seconds <= 7 * 86400:
        raise UsageError(f"{value!r} is not between a moment and a week")
    return seconds


def _positive(value: Any, _: str) -> int:
    if not str(value).isdecimal() or int(value) < 1:
        raise UsageError(f"{value!r} is not a whole number above 0")
    return int(value)


def _remote(value: Any, _: str) -> str:
    url = str(value)  # never repeated in a message: it may hold a password
    scheme = url.partition("://")[0]
    if url and not url.startswith(("s3://", "gs://", "az://", "oci://", "file:///")):
        raise UsageError(f"a remote is {REMOTES}")
    if scheme == "oci" and not re.fullmatch(_REPOSITORY, url := url.rstrip("/")):
        hints = "The tag is a release's name, and the login is `docker login`'s"
        raise UsageError(f"a registry is oci://HOST/REPOSITORY, in lower case. {hints}")
    if scheme in _CREDENTIALS and ("@" in url or "?" in url):
        raise UsageError(f"put credentials in the {_CREDENTIALS[scheme]} variables, not in the URL")
    return url


def _one_of(what: str, *choices: str) -> Callable[[Any, str], str]:
    def parse(value: Any, _: str) -> str:
        if (word := str(value).lower()) not in choices:
            raise UsageError(f"{value!r} is not {what}; {suggestion(word, choices)}")
        return word

    return parse


def _clients(value: Any, base: str) -> str:
    words = value if isinstance(value, list | tuple) else re.findall(r"[^\s,:;]+", str(value))
    parse = _one_of("a choice of clients", "all", *CLIENTS)
    chosen = {parse(word, base) for word in words or [value]}
    return "all" if "all" in chosen else ",".join(name for name in CLIENTS if name in chosen)


# Each setting's parser and parsed default. A parser takes the value and the folder that relative
# paths start in: the config file's folder, or "" for the working directory.
_SETTINGS: dict[str, tuple[Callable[[Any, str], Any], object]] = {
    "dir": (_folder, "/"),  # the real default depends on the user, and is filled in last
    "arch": (_targets, ()),
    "max_size": (_size, 5 << 30),
    "auto_prune": (_switch, False),
    "frozen": (_switch, False),
    "layers": (_folders, ()),
    "remote": (_remote, ""),
    "remote_timeout": (_seconds, 10.0),
    "trusted_keys": (_key_files, ()),
    "timeout": (_seconds, 600.0),
    "pch": (_switch, True),
    "header_cache_size": (_size, 1 << 30),
    "look_ahead": (_switch, True),
    "clients": (_clients, "all"),
    "max_leases": (_positive, 8),
    "log": (_one_of("a level", "debug", "info", "warning", "error"), "warning"),
}
