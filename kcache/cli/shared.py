"""The options that several commands take, and how Tab completes them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Annotated

import typer

from kcache.api import Parts
from kcache.inputs import settings
from kcache.store import pins
from kcache.support.errors import KcacheError

_COMMON_TARGETS = (70, 75, 80, 86, 87, 89, 90, "90a", 100, 103, 110, 120, 121)


def assemble(directory: str | None) -> Parts:
    return Parts(settings.load(dir=directory))


def _indexed(context: typer.Context, column: str, prefix: str) -> Iterator[str]:
    from kcache.store.index import Index

    with suppress(KcacheError):
        for store in assemble(context.params.get("cache_dir")).stores:
            with Index(store, as_is=True) as index:
                yield from index.distinct(column, prefix, 200)


def complete_name(context: typer.Context, incomplete: str) -> list[str]:
    return _plain(_indexed(context, "name", incomplete))


def _plain(names: Iterable[str]) -> list[str]:
    """Names come from users, and a shell or a terminal would act on some of what they may hold."""
    return [name for name in names if all(c.isalnum() or c in "_-.@+" for c in name)]


def complete_subject(context: typer.Context, incomplete: str) -> list[str]:
    keys = _indexed(context, "key", incomplete) if incomplete else ()
    return complete_name(context, incomplete) + [key[: max(12, len(incomplete))] for key in keys]


def _complete_target(context: typer.Context, incomplete: str) -> list[str]:
    done, comma, last = incomplete.rpartition(",")
    known = {"native", *(f"sm_{n}" for n in _COMMON_TARGETS), *_indexed(context, "arch", last)}
    return sorted(done + comma + target for target in known if target.startswith(last))


def complete_pin(context: typer.Context, incomplete: str) -> list[str]:
    with suppress(KcacheError, OSError):
        return _plain(pins.read_all(assemble(context.params.get("cache_dir")).stores.own))
    return []


def complete_from(*choices: str) -> Callable[[], list[str]]:
    return lambda: list(choices)


CacheDir = Annotated[
    str | None, typer.Option("--cache-dir", metavar="DIR", help="The store to use.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only what goes wrong.")]
Arch = Annotated[
    list[str] | None,
    typer.Option(
        "--arch",
        metavar="TARGET",
        help="Such as sm_90, 8.0, compute_90, native, or a list: 80,90.",
        autocompletion=_complete_target,
    ),
]
Include = Annotated[
    list[str] | None,
    typer.Option("-I", "--include", metavar="DIR", help="Search here for headers."),
]
Define = Annotated[
    list[str] | None, typer.Option("-D", "--define", metavar="NAME[=VALUE]", help="Define a macro.")
]
Option = Annotated[
    list[str] | None, typer.Option("--option", metavar="OPT", help="Pass an option to NVRTC.")
]
Jobs = Annotated[
    int | None,
    typer.Option(
        "-j",
        "--jobs",
        metavar="N",
        min=1,
        help="Compile N at once. Default: as cores and memory allow.",
    ),
]
Timeout = Annotated[
    str | None,
    typer.Option("--timeout", metavar="TIME", help="The limit for one compile. Default: 10min."),
]
Pattern = Annotated[
    str | None,
    typer.Argument(metavar="PATTERN", hidden=True, autocompletion=complete_name),
]
