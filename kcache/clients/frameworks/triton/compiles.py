"""One call of `triton.compile`: its front end runs here, and its later stages come from kcache.

Triton's own function still does the rest, such as writing its folder and calling its listener. Only
the functions in its table of stages are replaced.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from kcache import tools
from kcache.clients.fallback import Fallback
from kcache.clients.frameworks import defining_files
from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.client import FrameworksClient
from kcache.clients.frameworks.triton import hooks
from kcache.clients.frameworks.triton.calls import Written, adapter, driver, state
from kcache.inputs import source_versions
from kcache.model.reasons import Bypass, Miss, Requester, Verdict
from kcache.model.request import TRITON, IncludeContext, Job, SourceVersion
from kcache.store import old_formats
from kcache.tools.base import Call
from kcache.tools.triton import ir, options, outputs
from kcache.tools.triton.outputs import Stages
from kcache.tools.triton.tool import LIBDEVICE
from kcache.util import text
from kcache.util.errors import Cause, FrozenMissError, NoCompilerError, Uncacheable

Stage = Callable[[Any, dict[str, Any]], Any]  # takes the last stage's result, and the metadata

_MOST_RETRIES = 5  # to get a kernel out of a folder whose files keep being damaged
_GENERATED = "torch._inductor.runtime.compile_tasks."  # starts the names of Inductor's modules
_MOST_LIBRARY_BYTES = 64 << 20


class _Paused(BaseException):
    """Ends Triton's function once its front end has run."""


class Compile:
    """A compile. `finish` alone does it all; a tuner calls `start` and `resolve` ahead of that."""

    def __init__(self, run: Callable[[], Any], source: Any, target: Any, settings: Any) -> None:
        """`run` is Triton's function with its arguments, which the others repeat."""
        self._run, self._source, self._target, self._settings = run, source, target, settings
        self._name = str(getattr(source, "name", os.path.basename(str(source))))
        self._written = Written()
        self._pauses = False
        # What a paused call has made: the front end's module as text, the first stage's module,
        # and the metadata so far.
        self._front_end: tuple[str, Any, dict[str, Any]] | None = None
        self._request: Callable[[], Stages | None] | None = None  # until it has been called
        self._stages: Stages | None = None  # None means that Triton's own stages must run
        self._printed = ("", "")
        self._is_new = True

    @property
    def identity(self) -> object:
        """A value that is equal for equal calls."""
        source = self._source if isinstance(self._source, str) else self._source.hash()
        return source, repr(self._target), repr(self._settings)

    @property
    def has_served_stages(self) -> bool:
        """Whether the call runs the stages that kcache serves: for NVIDIA, from the first on."""
        is_later_ir = isinstance(self._source, str) and not self._source.endswith(".ttir")
        return getattr(self._target, "backend", "") == "cuda" and not is_later_ir

    def start(self) -> None:
        """Run the front end on this thread, and stop there. Raise what the front end raises."""
        self._pauses = True
        try:
            with suppress(_Paused):
                self._attempt()
        finally:
            self._pauses = False

    def resolve(self) -> None:
        """Find the later stages' results, or wait for a worker's. Any thread may call this."""
        if request := self._request:
            self._request = None
            self._stages = request()

    def build_launcher(self) -> None:
        """Have Triton make the launcher of a call that is resolved, so that a launch finds it."""
        if self._front_end and self._stages:
            metadata = SimpleNamespace(**{**self._front_end[2], **self._stages.metadata})
            driver().launcher_cls(self._source, metadata)

    def finish(self) -> Any:
        """Return the compiled kernel. Repeat the call if Triton has read a damaged file.

        The files are whole when Triton gets their paths, but may be cut before it reads them.
        """
        if not self.has_served_stages:
            adapter.bypassed(self._name, "it is not for NVIDIA's GPUs, or starts at a later stage")
            with adapter.compiling():
                return self._run()
        for _ in range(_MOST_RETRIES):
            try:
                kernel = self._attempt()
                if _is_made_of(kernel, self._written.files):
                    return kernel
            except (OSError, ValueError):
                if not any(name.endswith(".json") for name in self._written.files):
                    raise
        return self._attempt()

    def _attempt(self) -> Any:
        self._written.files.clear()
        with ExitStack() as at_end:
            front_end, self._front_end = self._front_end, None
            if front_end:  # running it twice would repeat what it prints, and take as long again
                vars(self._source)["make_ir"] = lambda *_, **__: front_end[0]
                at_end.callback(vars(self._source).pop, "make_ir")
            replace = partial(self._replace_stages, front_end, at_end)
            at_end.enter_context(state.set(written=self._written, replace_stages=replace))
            kernel = self._run()
        if self._is_new:  # the program has replaced the function that lists the stages
            self._is_new = False
            adapter.bypassed(self._name, "the program hooks Triton's stages")
        return kernel

    def _replace_stages(
        self,
        front_end: tuple[str, Any, dict[str, Any]] | None,
        at_end: ExitStack,
        backend: Any,
        stages: dict[str, Stage],
        settings: Any,
        language: Any,
    ) -> None:
        """Replace the functions in Triton's table `stages`, which is in the order that they run."""
        real = dict(stages)
        first, second, *_ = real

        def repeat_first(_: Any, metadata: dict[str, Any]) -> Any:
            assert front_end
            metadata.update(front_end[2])
            return front_end[1]

        def later(name: str, module: Any, metadata: dict[str, Any]) -> Any:
            if name == second:
                if self._is_new:
                    self._is_new = False
                    self._prepare(backend, settings, language, first, module)
                if self._pauses:
                    source = self._written.files[f"{self._name[:150]}.source"].decode()
                    self._front_end = source, module, dict(metadata)
                    raise _Paused
                self.resolve()
                self._begin_back_end(metadata, at_end)
            return self._stages.results[name] if self._stages else real[name](module, metadata)

        stages.update({name: partial(later, name) for name in real if name != first})
        if front_end:
            stages[first] = repeat_first

    def _begin_back_end(self, metadata: dict[str, Any], at_end: ExitStack) -> None:
        """Repeat what the stored stages have set and printed, or prepare for the real ones."""
        if not self._stages:
            at_end.enter_context(adapter.compiling())
            return
        metadata.update(self._stages.metadata)
        printed, self._printed = self._printed, ("", "")
        for fd, output in enumerate(printed, 1):
            with suppress(OSError):
                if output:
                    os.write(fd, text.encode(output))

    def _prepare(self, backend: Any, settings: Any, language: Any, stage: str, module: Any) -> None:
        """Make the request for the IR in `module`, or else report a bypass."""
        with adapter.shielded():
            if obstacle := hooks.obstacle(backend, settings):
                adapter.bypassed(self._name, obstacle)
                return
            describe = partial(self._job, backend, settings, language, str(module))
            job = Fallback(components(), TRITON).attempt(describe)
            if isinstance(job, Bypass):
                adapter.bypassed(self._name, job)
            else:
                self._request = partial(self._served, job, stage, set(vars(settings)))

    def _job(self, backend: Any, settings: Any, language: Any, module: str) -> Job:
        folder = os.path.dirname(str(sys.modules["triton"].__file__))
        client = components().clients[FrameworksClient.name]
        assert isinstance(client, FrameworksClient)
        try:
            profile = client.profile_of_loaded(folder)
        except NoCompilerError as error:
            raise Uncacheable(Cause.COMPILER, str(error)) from None
        source, files = ir.without_paths(module)
        listed = options.encode(vars(settings), os.environ)
        listed += [options.GLUON] if language.name == "GLUON" else []
        context = IncludeContext(
            versions=self._versions(files), client=TRITON, library=profile.library, files=files
        )
        libraries = {
            name: text.read_regular(path, _MOST_LIBRARY_BYTES)[0]
            for name, path in settings.extern_libs
            if os.path.realpath(path) != os.path.realpath(f"{folder}/{LIBDEVICE}")
        }
        target = f"sm_{backend.target.arch}"
        call = Call(profile.compiler, self._name, source, listed, target, "cubin", context)
        return tools.named(TRITON).job(call._replace(binaries=libraries))

    def _versions(self, files: tuple[str, ...]) -> tuple[SourceVersion, ...]:
        """Return the versions of the packages, and of the user's files, that define the kernel."""
        function = getattr(self._source, "fn", None)  # which a file of IR lacks
        module = str(getattr(function, "__module__", ""))
        found = [*_package_of("torch" if module.startswith(_GENERATED) else module)]
        if function is None:
            found += defining_files.versions((), [self._source])
        elif not module.startswith(_GENERATED):
            found += defining_files.versions([function, *self._source.constants.values()], files)
        return tuple(dict.fromkeys([*found, *_package_of(TRITON)]))

    def _served(self, job: Job, stage: str, option_names: set[str]) -> Stages | None:
        """Return the job's stages from a store or a worker, or None if Triton must run them."""
        try:
            work = partial(self._resolved, job, stage, option_names)
            result = Fallback(components(), TRITON).attempt(work)
        except FrozenMissError:
            components().reporter.warn_of_frozen_miss(job.name, TRITON)
            return None
        if isinstance(result, Bypass):
            adapter.bypassed(job.name, result)
            return None
        return result

    def _resolved(self, job: Job, stage: str, option_names: set[str]) -> Stages | None:
        parts, miss = components(), None
        may_be_old = any(store.has_entries(old_formats.BUCKETS) for store in parts.stores)
        if (may_be_old or parts.settings.lookup_remote) and not parts.stores.find(job):
            if isinstance(old := self._in_an_old_format(job, stage, option_names), Stages):
                return old
            miss = old
        entry = parts.resolver.get(job, miss=miss).entry
        if entry.failed:  # Triton's own stages raise its own exception
            parts.reporter.compiled_again(entry.built.seconds)
            return None
        self._printed = entry.stdout, entry.stderr
        return outputs.unpacked(entry)

    def _in_an_old_format(self, job: Job, stage: str, options: set[str]) -> Stages | Miss | None:
        """Return the stages of a kernel that is stored under Triton's key, or why it is no use."""
        from kcache.store.old_formats import faults, triton

        parts, old_job = components(), triton.job_for(job, self._written.key)
        for found in parts.resolver.candidates(old_job):
            if stages := triton.stages(found.entry, job, stage, options):
                parts.reporter.used(old_job, found, Requester.PROGRAM)
                parts.reporter.requested(job, Verdict.COMPILED)
                return stages
        is_stored = any(store.candidates(old_job.request.digest) for store in parts.stores)
        return faults.MISS if is_stored else None


def _package_of(module: str) -> tuple[SourceVersion, ...]:
    file = getattr(sys.modules.get(module), "__file__", None)
    return source_versions.of_module(module, file) if file and module != "__main__" else ()


def _is_made_of(kernel: Any, files: dict[str, bytes]) -> bool:
    """Return whether Triton has read the binary, each IR and the metadata as they were written.

    Another program may write other files under the same key, since that key has holes.
    """
    forms = (x if isinstance(x, bytes) else x.encode() for x in kernel.asm.values())
    written = next(json.loads(data) for name, data in files.items() if name.endswith(".json"))
    read = json.loads(json.dumps(kernel.metadata._asdict(), default=vars))
    return all(x in files.values() for x in forms) and written.items() <= read.items()
