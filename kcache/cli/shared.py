"""The options that several commands take, and their shell completion."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kcache import settings
from kcache.model.client_table import FRAMEWORKS
from kcache.model.request import DEFAULT_CLIENT
from kcache.model.targets import GPUS
from kcache.util.errors import KcacheError

if TYPE_CHECKING:
    from kcache.clients.components import Components

_COMMON_TARGETS = (70, 75, 80, 86, 87, 89, 90, "90a", 100, 103, 110, 120, 121)


def assemble(directory: str | None) -> "Components":
    """Load the settings, and return them with the stores, clients and service connection to use.

    `directory` is the value of --cache-dir, or None for the configured store.
    """
    from kcache.clients.components import Components  # lazy, since `run` does not need it

    return Components(settings.load(dir=directory))


def _indexed(ctx: Any, column: str, prefix: str) -> Iterator[str]:
    """Yield up to 200 values from each store's index that are in `column` and start with `prefix`.

    This is for shell completion, so no index is updated, and a KcacheError only ends the list.
    """
    from kcache.store.index import Index

    with suppress(KcacheError):
        for store in assemble(ctx.params.get("cache_dir")).stores:
            with Index(store, read_only=True) as index:
                yield from index.distinct(column, prefix, 200)


def complete_name(ctx: Any, incomplete: str) -> list[str]:
    return _plain(_indexed(ctx, "name", incomplete))


def _plain(names: Iterable[str]) -> list[str]:
    """Keep only names with no special characters, which a shell or a terminal might act on.

    Names come from users, and may hold anything.
    """
    return [name for name in names if all(c.isalnum() or c in "_-.@+" for c in name)]


def complete_subject(ctx: Any, incomplete: str) -> list[str]:
    keys = _indexed(ctx, "key", incomplete) if incomplete else ()
    return complete_name(ctx, incomplete) + [key[: max(12, len(incomplete))] for key in keys]


def _complete_target(ctx: Any, incomplete: str) -> list[str]:
    done, comma, last = incomplete.rpartition(",")
    known = {"native", *(f"sm_{n}" for n in _COMMON_TARGETS), *_indexed(ctx, "arch", last)}
    known |= GPUS.keys() if last else set()
    return sorted(done + comma + target for target in known if target.startswith(last))


def complete_pin(ctx: Any, incomplete: str) -> list[str]:
    from kcache.store import pins

    with suppress(KcacheError, OSError):
        return _plain(pins.read_all(assemble(ctx.params.get("cache_dir")).stores.own))
    return []


def _complete_client(ctx: Any, incomplete: str) -> list[str]:
    """Complete the usual clients, and any other that the store has counted."""
    from kcache.store.counters import counts_by_client
    from kcache.store.index import Index

    known = {DEFAULT_CLIENT, *FRAMEWORKS}
    with suppress(KcacheError):
        store = assemble(ctx.params.get("cache_dir")).stores.own
        with Index(store, read_only=True) as index:
            known.update(counts_by_client(index.counters()))
    return _plain(sorted(name for name in known if name.startswith(incomplete)))


def complete_from(*choices: str) -> Callable[[], list[str]]:
    return lambda: list(choices)


CacheDir = Annotated[str | None, Option("--cache-dir", metavar="DIR", help="The store to use.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only what goes wrong.")]
Strict = Annotated[
    bool, Option("--strict", help="Fail on any warning that the deployment is incomplete.")
]
Arch = Annotated[
    list[str] | None,
    Option(
        "--arch",
        metavar="TARGET",
        help="Such as sm_90, 8.0, compute_90, H100, native, or a list: 80,90.",
        autocompletion=_complete_target,
    ),
]
Include = Annotated[
    list[str] | None, Option("-I", "--include", metavar="DIR", help="Search here for headers.")
]
Define = Annotated[
    list[str] | None, Option("-D", "--define", metavar="NAME[=VALUE]", help="Define a macro.")
]
CompilerOption = Annotated[
    list[str] | None, Option("--option", metavar="OPT", help="Pass an option to the compiler.")
]
Jobs = Annotated[
    int | None,
    Option(
        "-j",
        "--jobs",
        metavar="N",
        min=1,
        help="Compile N at once. Default: as cores and memory allow.",
    ),
]
Timeout = Annotated[
    str | None,
    Option("--timeout", metavar="TIME", help="The limit for one compile. Default: 10min."),
]
Pattern = Annotated[
    str | None, Argument(metavar="PATTERN", hidden=True, autocompletion=complete_name)
]
Client = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Only this client's entries, such as cupy's or triton's.",
        autocompletion=_complete_client,
    ),
]
WithData = Annotated[
    bool, Option("--with-data", help="Also ship the entries that hold a program's arrays.")
]
Sign = Annotated[
    str | None,
    Option("--sign", metavar="KEY", help="Sign the release with this Ed25519 private key (PEM)."),
]


def pin_option(meaning: str) -> Any:
    return Option("--pin", metavar="NAME", help=meaning, autocompletion=complete_pin)
