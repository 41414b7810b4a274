"""The profiles of all clients: CuPy's, and one for each compiler that a program loads by itself."""

from collections.abc import Sequence

from kcache.clients.cupy.client import NVRTC, CupyClient
from kcache.model.client import Profile

FINDER = f"{__name__}:find"  # for the workers of a cluster


def find(tool: str = NVRTC, library: str = "") -> Profile:
    return Profiles().profile(tool, library)


class Profiles(CupyClient):
    """See `Client`. A `library` stands for the native client."""

    def __init__(self) -> None:
        super().__init__()
        self._of_libraries: dict[tuple[str, str], Profile] = {}

    def profile(self, tool: str, library: str = "", /) -> Profile:
        if not library:
            return super().profile(tool)
        if (tool, library) not in self._of_libraries:
            from kcache.clients.native import client

            self._of_libraries[tool, library] = client.profile(tool, library)
        return self._of_libraries[tool, library]

    def loaded(self, tool: str, path: str, builtins: Sequence[str]) -> Profile:
        """For the very library that a program has loaded, which also has these NVRTC builtins."""
        from kcache.clients.native import client

        profile = client.profile(tool, name := client.name_of(path), path)
        if tool == NVRTC:
            profile = profile._replace(compiler=client.with_builtins(profile.compiler, builtins))
        self._of_libraries[tool, name] = profile
        return profile

    def known_profiles(self) -> tuple[Profile, ...]:
        return (*super().known_profiles(), *list(self._of_libraries.values()))
