"""Find the compiler that a recorded command names."""

import os

from kcache.model.client import Client, Profile
from kcache.model.request import COMMAND, Compiler
from kcache.util.errors import NoCompilerError, UsageError


class CommandsClient(Client):
    """Its `library` is "command", a space, and the compiler's path in its portable form."""

    name = "commands"

    def serves(self, library: str) -> bool:
        return library.partition(" ")[0] == COMMAND

    def profile(self, tool: str, library: str = "", /) -> Profile:
        """Return the compiler at the recorded path, or else one of its name that is found here.

        That only reads its file. A worker refuses to run one that is not found here.
        """
        from kcache.inputs.recording import portable
        from kcache.tools.command import compilers

        if tool != COMMAND:
            raise UsageError(f"a command has no {tool}")
        if (tool, library) not in self.profiles:
            recorded = library.partition(" ")[2]
            name, path = os.path.basename(recorded), portable.decode(recorded, "/") or ""
            try:
                if not (
                    path := path if os.path.isfile(path) else next(compilers.found_here(name), "")
                ):
                    raise NoCompilerError(f"{name} is not installed; put it on PATH")
                compiler = compilers.identify(path)
            except NoCompilerError as error:
                compiler = Compiler.absent(tool, str(error))
            self.profiles[tool, library] = Profile("", compiler, library=library)
        return self.profiles[tool, library]
