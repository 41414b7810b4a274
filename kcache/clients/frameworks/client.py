"""Find the Triton that a recording needs, and report on the installed frameworks for `doctor`."""

import importlib.util
import os
import shlex
from collections.abc import Iterator, Mapping

from kcache.inputs import source_versions
from kcache.model.client import Client, Profile
from kcache.model.client_table import FRAMEWORKS
from kcache.model.findings import Finding, Health
from kcache.model.request import TRITON, Compiler
from kcache.util import packages
from kcache.util.errors import NoCompilerError, UsageError


class FrameworksClient(Client):
    """Triton, torch.compile and JAX. Only Triton has a compiler that kcache can run.

    Its `library` is "triton", followed by any variables that choose a package's ptxas, as in
    `triton TRITON_PTXAS_PATH=package:torch/bin/ptxas`. PyTorch sets that by itself.
    """

    name = "frameworks"

    def serves(self, library: str) -> bool:
        return library.partition(" ")[0] == TRITON

    def profile(self, tool: str, library: str = "", /) -> Profile:
        if tool != TRITON:
            raise UsageError(f"Triton has no {tool}")
        if (tool, library) not in self.profiles:
            try:
                compiler = _identify(_installed_triton(), _recorded_ptxas(library) | _chosen())
            except NoCompilerError as error:
                compiler = Compiler.absent(tool, str(error))
            self.profiles[tool, library] = Profile("", compiler, library=library)
        return self.profiles[tool, library]

    def profile_of_loaded(self, folder: str) -> Profile:
        """Return the profile of the Triton in `folder`, with the ptxas that it would run now."""
        from kcache.inputs.recording import portable

        chosen = _chosen()
        named = ((variable, portable.in_a_package(path)) for variable, path in chosen.items())
        library = " ".join([TRITON, *(f"{variable}={name}" for variable, name in named if name)])
        self.profiles[TRITON, library] = Profile("", _identify(folder, chosen), library=library)
        return self.profiles[TRITON, library]

    def findings(self) -> Iterator[Finding]:
        for framework in FRAMEWORKS.values():
            title, package, oldest, newest, *_ = framework
            if not (installed := source_versions.of_installed(package)):
                yield Finding(title, Health.OK, "not installed")
            elif framework.is_too_old(installed.version):
                detail = f"{installed.version}, which kcache does not serve"
                yield Finding(title, Health.NOTE, detail, f"upgrade it to {oldest} or later")
            elif framework.is_newer_than_tested(installed.version):
                detail = f"{installed.version}, newer than those tested ({oldest} to {newest})"
                remedy = "`kcache run --audit -- COMMAND` shows whether it is served"
                yield Finding(title, Health.NOTE, detail, remedy)
            else:
                yield Finding(title, Health.OK, installed.version)


def _installed_triton() -> str:
    spec = importlib.util.find_spec(TRITON)
    if not (spec and spec.origin):
        raise NoCompilerError("Triton is not installed; install the program's own release of it")
    return os.path.dirname(spec.origin)


def _chosen() -> dict[str, str]:
    """Return the variables that choose a ptxas here. Like Triton, ignore one that names none."""
    import shutil

    from kcache.tools.triton.tool import PTXAS_VARIABLES

    found = ((name, shutil.which(os.environ.get(name, ""))) for name in PTXAS_VARIABLES)
    return {name: os.path.abspath(path) for name, path in found if path}


def _recorded_ptxas(library: str) -> dict[str, str]:
    """Return the variables in a `library`, with local paths.

    A recording is untrusted data, so it may name only a program called ptxas in a package.
    """
    from kcache.inputs.recording import portable
    from kcache.tools.triton.tool import PTXAS_VARIABLES

    paths = {}
    for variable, _, name in (word.partition("=") for word in library.split()[1:]):
        path = name.startswith("package:") and portable.decode(name, "/")
        is_ptxas = path and os.path.basename(path) in PTXAS_VARIABLES.values()
        if not (path and is_ptxas and variable in PTXAS_VARIABLES and packages.is_installed(path)):
            raise NoCompilerError(f"{name} is not installed; install the program's own packages")
        paths[variable] = path
    return paths


def _identify(folder: str, ptxas: Mapping[str, str]) -> Compiler:
    from kcache.tools.triton.tool import identify

    return identify(folder, shlex.join(f"{name}={path}" for name, path in sorted(ptxas.items())))
