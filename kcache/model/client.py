"""The seam for clients: those who ask for kernels.

A client turns its own calls into `Call`s for a tool. All that the layers below may know of it is
its profile.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from kcache.model.reasons import Finding
from kcache.model.request import Compiler, Hints, IncludeContext, SourceVersion
from kcache.util import packages
from kcache.util.errors import NoCompilerError


class Profile(NamedTuple):
    """A client's use of one tool here: which compiler, and what it adds to each call."""

    version: str  # empty if the client's own package is absent
    compiler: Compiler
    options: tuple[str, ...] = ()  # added after the user's, and so overriding them
    fallback_options: tuple[str, ...] = ()  # added unless the user gave them a value
    before: tuple[str, ...] = ()  # the toolkit's folders that are searched before the user's
    after: tuple[str, ...] = ()
    hints: Hints = Hints()
    versions: tuple[
        SourceVersion, ...
    ] = ()  # of the client's own package, for the sources that it writes
    for_files: tuple[str, ...] = ()  # searched last for a kernel that is not the client's own call
    link: tuple[str, ...] = ()  # the tool and the source with which it links relocatable code
    library: str = ""  # as in a site
    root: str = ""  # of the CUDA Toolkit that its compiler is a part of

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> "Profile":
        profile = cls(*_frozen(row))
        versions = tuple(map(SourceVersion._make, profile.versions))
        compiler, hints = Compiler(*profile.compiler), Hints(*profile.hints)
        return profile._replace(compiler=compiler, hints=hints, versions=versions)

    @property
    def folders(self) -> tuple[str, ...]:
        return self.before + self.after + self.for_files

    def added_to(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """The options that the client adds to these, which are in canonical form."""
        named = {option.partition("=")[0] for option in given}
        fallbacks = (o for o in self.fallback_options if o.partition("=")[0] not in named)
        return (*self.options, *fallbacks)

    def with_default_folders(self, context: IncludeContext, is_a_file: bool) -> IncludeContext:
        search = (*self.before, *context.search, *self.after, *self.for_files * is_a_file)
        return self.marked(context._replace(search=search))

    def marked(self, context: IncludeContext) -> IncludeContext:
        """The site, saying which of its folders are this toolkit's or another package's."""
        others = (folder for folder in context.search if folder not in self.folders)
        return context._replace(
            toolkit=tuple(folder for folder in self.folders if folder in context.search),
            packages=tuple(f for f in others if packages.is_installed(f) or self.is_cudas(f)),
        )

    def is_cudas(self, folder: str) -> bool:
        is_cudas_alone = os.path.basename(self.root).startswith("cuda")  # unlike a conda prefix
        return is_cudas_alone and os.path.realpath(folder).startswith(f"{self.root}/")

    def moved_here(self, context: IncludeContext) -> IncludeContext:
        """A site from another environment, with this one's toolkit in place of its own."""
        if set(context.toolkit) <= set(self.folders):
            return context
        moved = self.with_default_folders(
            context._replace(search=context.own_folders), bool(context.file)
        )
        return moved._replace(packages=context.packages)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


FindProfile = Callable[[str, str], Profile]  # as `Client.profile`


class OwnCache(NamedTuple):
    """Where a client keeps kernels by itself."""

    folder: str
    names: str  # a pattern for those of its files


class Client(Protocol):
    """What the rest of kcache asks of a client."""

    @property
    def version(self) -> str:
        """Of its package. Empty if that is absent."""

    def profile(self, tool: str, library: str = "", /) -> Profile:
        """How it uses that tool, whose compiler may be absent. `library` is as in a site.

        It is found on first use, since looking after a store needs no compiler.
        """

    def known_profiles(self) -> tuple[Profile, ...]:
        """Those that have been found so far."""

    def notice_upgrade(self) -> bool:
        """Whether its compiler was replaced on disk, and the profile now names the new one."""

    def own_cache(self) -> OwnCache:
        """It needs neither the client nor a compiler to be installed."""

    def findings(self) -> Iterator[Finding]:
        """Its own checks, for `doctor`."""


def profile_if_installed(client: Client, tool: str, library: str = "") -> Profile | None:
    """For the commands that can do without a compiler."""
    with suppress(NoCompilerError):
        if not (profile := client.profile(tool, library)).compiler.missing:
            return profile
    return None
