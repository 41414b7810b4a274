"""Keep the results of `triton.autotune`, and compile a tuner's configurations side by side."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from types import ModuleType
from typing import Any

from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.triton import calls
from kcache.clients.frameworks.triton.calls import adapter, state
from kcache.clients.patching import ThreadState, wrap
from kcache.model.artifact import ArtifactRequest, Kind

_TURNED_ON = "_kcache_turned_on"  # marks a tuner whose results kcache, not the user, chose to keep


class _Tuning(ThreadState):
    """The tuning that this thread is about to do, from the pruning of its configurations on."""

    def __init__(self) -> None:
        self.keywords: dict[str, Any] = {}  # the launch's keyword arguments
        self.uncompiled: Sequence[Any] = ()  # the configurations, until the first is benchmarked
        self.results: dict[object, Any] = {}  # each compile's kernel, or its exception


_tuning = _Tuning()


class _Collected(BaseException):
    """Ends a launch at the point where it would compile."""


def install(autotuner: ModuleType) -> None:
    tuner_class = autotuner.Autotuner

    @wrap(tuner_class, "__init__")
    def create(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> None:
        original(tuner, *args, **kwargs)
        has_chosen = tuner.cache_results or "TRITON_CACHE_AUTOTUNING" in os.environ
        if not (has_chosen or calls.knobs().runtime.interpret):
            vars(tuner).update({"cache_results": True, _TURNED_ON: True})

    @wrap(tuner_class, "prune_configs")
    def prune_configs(original: Any, tuner: Any, kwargs: dict[str, Any]) -> Any:
        configs = original(tuner, kwargs)
        _tuning.uncompiled, _tuning.results = configs, {}
        _tuning.keywords = kwargs if _TURNED_ON in vars(tuner) and len(configs) > 1 else {}
        return configs

    @wrap(tuner_class, "_bench")
    def bench(original: Any, tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
        if configs := _tuning.uncompiled:
            _tuning.uncompiled = ()
            with adapter.shielded():
                _tuning.results = _compiled_side_by_side(tuner, configs, args, meta)
        with state.set(divert=_take_result):
            return original(tuner, *args, config=config, **meta)

    @wrap(tuner_class, "warmup")
    def warm_up(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _tuning.set(keywords={}, uncompiled=()):  # so that no tensor is kept alive
            return original(*args, **kwargs)

    @wrap(tuner_class, "check_disk_cache")
    def check_disk_cache(original: Any, tuner: Any, key: Any, configs: Any, run: Any) -> Any:
        keywords, _tuning.keywords = _tuning.keywords, {}
        request = _request(tuner, key, configs)
        if _TURNED_ON not in vars(tuner):
            with state.set(tuning=request):
                return original(tuner, key, configs, run)
        if request and _look_up(
            partial(original, tuner), request, tuner, key, keywords, configs, run
        ):
            return True
        if key not in tuner.cache:
            run()
        return False


def _request(tuner: Any, key: Any, configs: Sequence[Any]) -> ArtifactRequest | None:
    """Describe a tuning, without the framework's key. Return None if it is not to be stored."""
    with adapter.shielded():
        if not calls.is_serving():
            return None
        if _survives_json(key, configs):
            function = _jit_function(tuner)
            details = calls.describe(function) | {"signature": ", ".join(map(str, key))}
            about = (function.__name__, adapter.version, calls.arch_of(calls.current_target()))
            return ArtifactRequest(adapter.client, Kind.TUNING, "", *about, details=details)
        _count_as_unstored(tuner)
    return None


def _count_as_unstored(tuner: Any) -> None:
    adapter.bypassed(
        _jit_function(tuner).__name__, "Triton can't store this tuning", compiles=False
    )


def _look_up(
    check: Callable[..., bool],
    request: ArtifactRequest,
    tuner: Any,
    key: tuple[Any, ...],
    keywords: dict[str, Any],
    configs: Sequence[Any],
    benchmark: Callable[[], None],
) -> bool:
    """Return True if Triton's `check` finds a tuning that works. If not, it may have tuned anew.

    This program has not asked for its tunings to be kept, so it must not be able to tell.
    """
    given, function = tuner.nargs | keywords, _jit_function(tuner)
    # Triton's key lacks the constants that are not in `key=`, though a winner may fail with others.
    variables = {parameter.name for parameter in function.params if not parameter.is_constexpr}
    constants = [f"{k}={v}" for k, v in given.items() if k not in variables and _is_plain(v)]
    whole_key = (*key, *sorted(constants))
    request = request._replace(details={**request.details, "constants": " ".join(constants)})
    try:
        with state.set(tuning=request):
            if not check(whole_key, configs, benchmark):
                return False
    except TypeError:
        if key not in tuner.cache:
            raise
        _count_as_unstored(tuner)  # the user's `do_bench` returns timings that JSON can't hold
        return False
    best = tuner.cache.pop(whole_key)
    launch = keywords | best.all_kwargs()
    try:  # `triton.heuristics` may have derived yet other constants
        if kernel := tuner.fn.run(*tuner.nargs.values(), **launch | {"warmup": True}):
            kernel._init_handles()
    except Exception:
        _count_as_unstored(tuner)
        return False
    tuner.cache[key], tuner.bench_time = best, 0.0
    tuner.pre_hook(tuner.nargs | launch, reset_only=True)  # as after a tuning: see `reset_to_zero`
    return True


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str | None | sys.modules["triton.language"].dtype)


def _jit_function(tuner: Any) -> Any:
    function = tuner.fn
    while not hasattr(function, "src") and hasattr(function, "fn"):  # through `triton.heuristics`
        function = function.fn
    return function


def _survives_json(key: Any, configs: Sequence[Any]) -> bool:
    """Return whether Triton can write this tuning to its cache, and read the same back."""
    plain = sys.modules["triton"].Config
    with suppress(TypeError, ValueError):
        fields = [vars(config) for config in configs]
        read_back = [vars(plain(**each)) for each in json.loads(json.dumps([fields, key]))[0]]
        return bool(key) and read_back == fields and all(type(each) is plain for each in configs)
    return False


def _compiled_side_by_side(
    tuner: Any, configs: Sequence[Any], args: Sequence[Any], meta: dict[str, Any]
) -> dict[object, Any]:
    """Compile the configurations on idle cores. Return each kernel or exception, by `_identity`.

    The tuner then gets them one at a time, so its errors and launches come in the usual order. This
    waits for all, since a compile beside a benchmark would distort its timings.
    """
    from kcache.service import capacity
    from kcache.util.threads import in_threads

    threads = capacity.workers(len(os.sched_getaffinity(0)))
    if threads < 2 or not components().settings.look_ahead or _is_observed(tuner):
        return {}
    compiles: dict[object, Callable[[], Any]] = {}

    def collect(work: Callable[[], Any], *call: Any) -> None:
        compiles[_identity(*call)] = partial(copy_context().run, _result_of, work)
        raise _Collected

    for config in configs:
        if not config.pre_hook:  # which may change the arguments, and so the kernel
            with state.set(divert=collect), suppress(_Collected, Exception):
                tuner.fn.run(*args, **meta | config.all_kwargs() | {"warmup": True})
    keys, results = list(compiles), {}
    if len(keys) > 1:
        tasks = dict(enumerate(compiles.values()))
        in_threads(tasks, threads, lambda number, result: results.update({keys[number]: result}))
    return results


def _is_observed(tuner: Any) -> bool:
    """Return whether the program has hooks that would notice compiles in another order."""
    knobs, asynchronous = calls.knobs(), sys.modules.get("triton.runtime._async_compile")
    return bool(
        tuner.user_defined_pre_hook
        or getattr(_jit_function(tuner), "pre_run_hooks", True)
        or knobs.runtime.jit_cache_hook
        or knobs.compilation.listener
        or (asynchronous and asynchronous.active_mode.get())
        or not calls.is_serving()
    )


def _identity(source: Any, target: Any, options: Any) -> object:
    return source.hash(), repr(target), repr(options)


def _result_of(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return error


def _take_result(work: Callable[[], Any], *call: Any) -> Any:
    """Return or raise what this compile gave when it ran ahead, or else run it now."""
    result = _tuning.results.pop(_identity(*call), None) if _tuning.results else None
    if isinstance(result, Exception):
        raise result
    return result or work()
