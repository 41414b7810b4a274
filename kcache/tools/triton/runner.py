"""Run the stages of Triton's back end in a worker, as `triton.compile` does after its first."""

import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from kcache.model import targets
from kcache.model.entry import Includes
from kcache.model.request import Compiler, Job
from kcache.tools import variables
from kcache.tools.observed_library import captured
from kcache.tools.running import Features, RunOptions, ToolOutput
from kcache.tools.triton import ir, options, outputs
from kcache.util import filesystem
from kcache.util.errors import CompilerReplacedError, InternalError, NoCompilerError

_WARP_SIZE = 32
_ALWAYS_READ = "MLIR_ENABLE_DUMP"  # if the log lacks this variable, the tracer is not working
# Errors that say nothing of the kernel, and so would not repeat.
_OF_THE_MACHINE = re.compile(r"No space|quota|[Mm]emory alloc|could not be opened|error code|SIG")


class TritonRunner:
    """Triton, imported into a host process that has native/getenv_tracer preloaded."""

    features = Features([], tracks_includes=True, has_pch=False)

    def __init__(
        self,
        compiler: Compiler,
        scratch: str,
        environment: Mapping[str, str],
        identity: Callable[[], str],
    ) -> None:
        """Replace this process's environment with `environment`, and import Triton.

        Raise NoCompilerError if that fails, and CompilerReplacedError unless `identity()` is then
        that of `compiler`.
        """
        # ptxas inherits the tracer, and finds the log through this process.
        self._log = f"/proc/{os.getpid()}/fd/{filesystem.memory_file('variables')}"
        self._environment = {
            **environment,
            **variables.as_mapping(compiler.variables),
            "LD_PRELOAD": os.environ.get("LD_PRELOAD", ""),
        }
        self._scratch = scratch if os.path.isdir(scratch) else None
        self._set_variables({})
        sys.path.insert(0, os.path.dirname(compiler.path))
        try:
            self._compiler: Any = importlib.import_module("triton.compiler.compiler")
        except Exception as error:
            raise NoCompilerError(f"can't import {compiler.path}: {error!r}") from None
        if identity() != compiler.identity:
            raise CompilerReplacedError(compiler.path)

    def run(self, job: Job, run_options: RunOptions) -> ToolOutput:
        with (
            tempfile.TemporaryDirectory(dir=self._scratch) as folder,
            captured(1) as stdout,
            captured(2) as stderr,
        ):
            tempfile.tempdir = folder  # Triton leaves ptxas's input behind after an error
            try:
                made, error = outputs.packed(self._stages(job, folder)), ""
            except Exception as failure:
                made, error = {}, f"{type(failure).__name__}: {failure}"
                if isinstance(failure, OSError | MemoryError) or _OF_THE_MACHINE.search(error):
                    raise InternalError(f"Triton failed on {job.name}: {error}") from None
            finally:
                tempfile.tempdir = None
                sys.stdout.flush()
            printed = stdout(), stderr()
        unset = variables.logged(self._log)
        return ToolOutput(
            made,
            Includes() if _ALWAYS_READ in unset else None,
            log=printed[1] + error,
            stdout=printed[0],
            stderr=printed[1],
            unset_variables=unset,
        )

    def _set_variables(self, more: Mapping[str, str]) -> None:
        os.environ.clear()
        os.environ.update({**self._environment, **more})

    def _stages(self, job: Job, folder: str) -> outputs.Stages:
        triton, fields = self._compiler, options.decode(job.request.options)
        self._set_variables({k: fields.pop(k) for k in options.VARIABLES if k in fields})
        language = sys.modules["triton.backends.compiler"].Language[
            fields.pop("language", "triton").upper()
        ]
        target = triton.GPUTarget("cuda", targets.number(job.request.arch), _WARP_SIZE)
        backend = triton.make_backend(target)
        parsed = backend.parse_options(fields | {"extern_libs": _written(job, folder)})
        # The variables that were read up to here have reached the request through the options.
        os.environ[variables.LOG] = self._log
        stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
        backend.add_stages(stages, parsed, language)
        context = triton.ir.context()
        triton.ir.load_dialects(context)
        backend.load_dialects(context)
        with open(path := f"{folder}/kernel.mlir", "w") as file:
            file.write(ir.with_paths(job.request.source, job.context.files))
        module = triton.parse(path, "ttir", context)
        results: dict[str, str | bytes] = {}
        metadata: dict[str, Any] = {}
        for name, stage in list(stages.items())[1:]:
            module = stage(module, metadata)
            results[name] = module if isinstance(module, bytes) else str(module)
        return outputs.Stages(results, metadata)


def _written(job: Job, folder: str) -> dict[str, str]:
    """Write the request's libraries of bitcode into `folder`, and return their paths by name."""
    paths = {}
    for number, (name, content) in enumerate(job.request.binaries):
        paths[name] = f"{folder}/{number}.bc"
        with open(paths[name], "wb") as file:
            file.write(content)
    return paths
