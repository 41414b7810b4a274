"""The ways of getting kernels that `compare.py` times, each in a process of its own."""

import multiprocessing
import os
import pickle
import runpy
import statistics
import sys
import time
from pathlib import Path


def _compile(kernel):
    from cuda.bindings import nvrtc

    source, options, names, _ = kernel
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    nvrtc.nvrtcDestroyProgram(program)


def _kernels(path):
    return pickle.loads(Path(path).read_bytes())


def _loader():
    import cupy

    cupy.cuda.Device().synchronize()
    return lambda binary: (module := cupy.cuda.Module(), module.load(binary))


def plain(path):
    """Gives the time of the compiles alone, with NVRTC loaded."""
    _compile(("", [], (), None))
    started = time.perf_counter()
    for kernel in _kernels(path):
        _compile(kernel)
    return time.perf_counter() - started


def pool(path):
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as workers:
        workers.map(_compile, _kernels(path), chunksize=1)
        workers.close()
        workers.join()


def program(script):
    """Run a CuPy program, and time CuPy's compile path: from source to a loaded module."""
    from cupy.cuda import compiler

    real, seconds = compiler._compile_module_with_cache, []

    def timed(*args, **kwargs):
        started = time.perf_counter()
        try:
            return real(*args, **kwargs)
        finally:
            seconds.append(time.perf_counter() - started)

    compiler._compile_module_with_cache = timed
    sys.argv, sys.path[0] = [script], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")
    return sum(seconds)


def floor(path):
    load, kernels = _loader(), _kernels(path)
    started = time.perf_counter()
    _modules = [load(binary) for *_, binary in kernels]
    return time.perf_counter() - started


def cuda_core(path, folder):
    """Hits in cuda.core's program cache. It can't check headers, so they get a constant digest."""
    from cuda.core import ProgramOptions
    from cuda.core.utils import FileStreamProgramCache, make_program_cache_key

    def key(source, options):
        arch = next(o.removeprefix("-arch=") for o in options if o.startswith("-arch="))
        folders = [option[2:] for option in options if option.startswith("-I")]
        return make_program_cache_key(
            code=source,
            code_type="c++",
            options=ProgramOptions(arch=arch, include_path=folders),
            target_type="cubin",
            extra_digest=repr(options).encode(),
        )

    load, kernels, cache = _loader(), _kernels(path), FileStreamProgramCache(folder)
    if not len(cache):
        for source, options, _, binary in kernels:
            cache[key(source, options)] = binary
    started = time.perf_counter()
    _modules = [load(cache[key(source, options)]) for source, options, _, _ in kernels]
    return time.perf_counter() - started


def repeated_load():
    import kcache

    examples = Path(__file__).resolve().parent.parent / "examples"
    source, include, seconds = examples / "kernels/saxpy.cu", [examples / "include"], []
    for _ in range(5000):
        started = time.perf_counter()
        kcache.load(source, include=include)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


if __name__ == "__main__":
    print(f"{globals()[sys.argv[1]](*sys.argv[2:]) or 0:.9f}", file=sys.stderr)
