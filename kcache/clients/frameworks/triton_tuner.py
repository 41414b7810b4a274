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

from kcache.clients.frameworks import triton_calls as calls
from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.triton_calls import adapter, state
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
    def bench(original: Any, tuner: Any, *args: Any, config: Any, **meta: Any) -> Any:
        if configs := _tuning.uncompiled:
            _tuning.uncompiled = ()
            with adapter.shielded():
                _tuning.results = _compiled_side_by_side(tuner, configs, args, meta)
        with state.set(divert=_take_result):
            return original(tuner, *args, config=config, **meta)

    @wrap(tuner_class, "check_disk_cache")
    def check_disk_cache(original: Any, tuner: Any, key: Any, configs: Any, run: Any) -> Any:
        keywords, _tuning.keywords = _tuning.keywords, {}  # so that no tensor is kept alive
        was_found = _look_up(partial(original, tuner, key, configs), tuner, key, configs, run)
        if was_found and _TURNED_ON in vars(tuner):
            # After tuning, Triton zeroes the `reset_to_zero` arguments. A program may rely on that.
            tuner.pre_hook(tuner.nargs | keywords | tuner.cache[key].all_kwargs(), reset_only=True)
        return was_found


def _look_up(
    check: Callable[[Callable[[], None]], bool],
    tuner: Any,
    key: Any,
    configs: Sequence[Any],
    benchmark: Callable[[], None],
) -> bool:
    """Return True if Triton's `check` finds the tuning. Otherwise run `benchmark`."""
    is_ours, function, request = _TURNED_ON in vars(tuner), _jit_function(tuner), None
    if calls.is_serving() and _survives_json(key, configs):
        with adapter.shielded():
            details = calls.describe(function) | {"signature": ", ".join(map(str, key))}
            about = (function.__name__, adapter.version, calls.arch_of(calls.current_target()))
            request = ArtifactRequest(adapter.client, Kind.TUNING, "", *about, details=details)
    elif calls.is_serving():
        adapter.bypassed(function.__name__, "Triton can't store this tuning", compiles=False)
    if is_ours and not request:
        benchmark()
        return False
    try:
        with state.set(tuning=request):
            return check(benchmark)
    except TypeError:
        if not (is_ours and key in tuner.cache):
            raise
        return False  # the user's `do_bench` returns timings that JSON can't hold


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
        is_plain = all(type(config) is plain for config in configs)
        return bool(key and is_plain and json.loads(json.dumps([fields, key]))[0] == fields)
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
