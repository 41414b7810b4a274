"""The interface for clients: the libraries and programs that request kernels.

A client turns its own calls into `Call`s for a tool. The layers below know a client only through
its `Profile`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from kcache.model.request import Compiler, Hints, IncludeContext, SourceVersion
from kcache.util import packages
from kcache.util.cached import cached
from kcache.util.errors import NoCompilerError

if TYPE_CHECKING:
    from kcache.model.findings import Finding


class Profile(NamedTuple):
    """How a client uses one tool on this machine: the compiler, and what it adds to each call."""

    version: str  # of the client's own package; empty if there is none
    compiler: Compiler
    options: tuple[str, ...] = ()  # added after the user's, and so overriding them
    fallback_options: tuple[str, ...] = ()  # added unless the user gave them a value
    before: tuple[str, ...] = ()  # the toolkit's folders that are searched before the user's
    after: tuple[str, ...] = ()  # those that are searched after the user's
    hints: Hints = Hints()
    versions: tuple[SourceVersion, ...] = ()  # of the client's package, for its generated sources
    for_files: tuple[str, ...] = ()  # searched last, but only for files, manifests and `load`
    link: tuple[str, ...] = ()  # the tool and the source that link the client's relocatable code
    library: str = ""  # as in `IncludeContext`
    root: str = ""  # the folder of the CUDA Toolkit that the compiler belongs to

    @property
    def folders(self) -> tuple[str, ...]:
        return self.before + self.after + self.for_files

    def added_to(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """Return the options that the client appends to the user's canonical options, `given`.

        These are all of `options`, then each of `fallback_options` that `given` does not set.
        """
        named = {option.partition("=")[0] for option in given}
        fallbacks = (o for o in self.fallback_options if o.partition("=")[0] not in named)
        return (*self.options, *fallbacks)

    def with_default_folders(self, context: IncludeContext, is_a_file: bool) -> IncludeContext:
        last = self.for_files if is_a_file else ()
        search = (*self.before, *context.search, *self.after, *last)
        return self.classify_folders(context._replace(search=search))

    def classify_folders(self, context: IncludeContext) -> IncludeContext:
        """Return the context with `toolkit` and `packages` filled in from its search folders."""
        others = (folder for folder in context.search if folder not in self.folders)
        return context._replace(
            toolkit=tuple(folder for folder in self.folders if folder in context.search),
            packages=tuple(f for f in others if packages.is_installed(f) or self.is_in_toolkit(f)),
        )

    def is_in_toolkit(self, folder: str) -> bool:
        """Return whether a folder is below `root`, the CUDA Toolkit's folder.

        Always False unless that is named cuda*, since /usr or a conda prefix holds other code too.
        """
        has_own_root = os.path.basename(self.root).startswith("cuda")  # unlike a conda prefix
        return has_own_root and os.path.realpath(folder).startswith(f"{self.root}/")

    def moved_here(self, context: IncludeContext) -> IncludeContext:
        """Return a context from another environment with its toolkit folders replaced by ours."""
        if set(context.toolkit) <= set(self.folders):
            return context
        without_toolkit = context._replace(search=context.own_folders)
        moved = self.with_default_folders(without_toolkit, bool(context.file))
        return moved._replace(packages=context.packages)


FindProfile = Callable[[str, str], Profile]  # the signature of `Registry.profile`


class OwnCache(NamedTuple):
    """Where a client keeps its own kernel cache."""

    folder: str
    names: str  # a pattern for the names of the cache's files


class Client(ABC):
    """Code that requests kernels, and how it uses each tool. clients/registry.py lists them."""

    name: str

    def __init__(self) -> None:
        # The profiles found so far, by tool and library.
        self.profiles: dict[tuple[str, str], Profile] = {}
        # True once the program has loaded its compiler, so that an upgrade on disk must be ignored.
        self.keeps_compiler = False

    @abstractmethod
    def serves(self, library: str) -> bool:
        """Return whether this client handles the requests that name this compiler library.

        `library` is the one that a program called directly, such as libnvrtc.so.13, or "" for CuPy.
        """

    @abstractmethod
    def profile(self, tool: str, library: str = "", /) -> Profile:
        """Return how the client uses a tool, such as "nvrtc". `library` is as for `serves`.

        If the compiler is not installed, the profile holds a `Compiler.absent` placeholder.
        """

    @cached
    def version(self) -> str:
        """The version of the client's package. Empty if no such package is installed."""
        return ""

    def notice_upgrade(self) -> None:
        """If a compiler was replaced on disk, drop the old profiles, unless `keeps_compiler`."""
        return

    def own_cache(self) -> OwnCache:
        """Return where the client, even if not installed, keeps its own cache; empty if nowhere."""
        return OwnCache("", "")

    def findings(self) -> Iterable["Finding"]:
        """Check the client's installation, for `doctor`."""
        return ()


class Registry:
    """The clients of one process, by name.

    Each is created on first use, so that a program imports only the one that it needs.
    """

    def __init__(self, names: Sequence[str], create: Callable[[str], Client]) -> None:
        self._names = names
        self._create = create
        self._clients: dict[str, Client] = {}

    def __getitem__(self, name: str) -> Client:
        return self._clients.get(name) or self._clients.setdefault(name, self._create(name))

    def __iter__(self) -> Iterator[Client]:
        return (self[name] for name in self._names)

    def profile(self, tool: str, library: str = "", /) -> Profile:
        """Return `Client.profile` from the client that serves `library`; by default, from CuPy."""
        return next(client for client in self if client.serves(library)).profile(tool, library)

    def profile_if_installed(self, tool: str, library: str = "") -> Profile | None:
        """Like `profile`, but return None if the compiler is absent."""
        with suppress(NoCompilerError):
            if not (profile := self.profile(tool, library)).compiler.missing:
                return profile
        return None
