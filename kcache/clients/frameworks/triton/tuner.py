"""Keep the results of `triton.autotune`, and compile a tuner's configurations side by side."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from kcache.clients.frameworks.adapter import Adapter, rebind
from kcache.clients.frameworks.artifacts import ArtifactRequest, Kind
from kcache.clients.frameworks.triton import calls
from kcache.clients.frameworks.triton.calls import Tuning, adapter, state
from kcache.clients.patching import ThreadState
from kcache.model.request import hashed

# The attribute that holds a tuner's `cache_results` as the program gave it, or None if it did not.
_CHOICE = "_kcache_choice"
_TURNED_ON = "_kcache_turned_on"  # marks a tuner whose results kcache, not the user, chose to keep


class _Tuning(ThreadState):
    """The tuning that this thread is about to do, from the pruning of its configurations on."""

    def __init__(self) -> None:
        self.keywords: dict[str, Any] = {}  # the launch's keyword arguments
        self.uncompiled: Sequence[Any] = ()  # the configurations, until the first is benchmarked
        self.started: dict[object, Any] = {}  # each `Compile` or its exception, by its identity


_tuning = _Tuning()


def install(autotuner: ModuleType) -> None:
    tuner_class = autotuner.Autotuner

    @adapter.wrap(tuner_class, "__init__", "cache_results", "do_bench")
    def create(original: Any, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _note_choice(args[0], _given(original, args, kwargs))

    @adapter.wrap(autotuner, "autotune", "cache_results")
    def autotune(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Tell a default `cache_results` from the program's own, which `Autotuner` can't."""
        decorate, choice = original(*args, **kwargs), _given(original, args, kwargs)
        return lambda function: _note_choice(decorate(function), choice)

    rebind(autotuner, "autotune")

    @adapter.wrap(tuner_class, "prune_configs", "kwargs")
    def prune_configs(original: Any, tuner: Any, kwargs: dict[str, Any]) -> Any:
        configs = original(tuner, kwargs)
        # An iterator can be read only once, and only Triton may do that.
        _tuning.uncompiled = configs if isinstance(configs, Sequence) else ()
        is_tuned = _TURNED_ON in vars(tuner) and len(_tuning.uncompiled) > 1
        _tuning.keywords, _tuning.started = kwargs if is_tuned else {}, {}
        return configs

    @adapter.wrap(tuner_class, "_bench", "config")
    def bench(original: Any, tuner: Any, /, *args: Any, config: Any, **meta: Any) -> Any:
        from kcache.clients.frameworks.triton import side_by_side

        if configs := _tuning.uncompiled:
            _tuning.uncompiled = ()
            with adapter.shielded():
                _tuning.started = side_by_side.compiled(tuner, configs, args, meta)
        with state.set(divert=partial(side_by_side.finished, _tuning.started)):
            return original(tuner, *args, config=config, **meta)

    @adapter.wrap(tuner_class, "warmup")
    def warm_up(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _tuning.set(keywords={}, uncompiled=()):  # so that no tensor is kept alive
            return original(*args, **kwargs)

    @adapter.wrap(tuner_class, "check_disk_cache", "tuning_key", "configs", "bench_fn")
    def check_disk_cache(original: Any, tuner: Any, key: Any, configs: Any, run: Any) -> Any:
        keywords, _tuning.keywords = _tuning.keywords, {}
        tuning = _described(tuner, key, configs)
        if _TURNED_ON not in vars(tuner):
            with state.set(tuning=tuning):
                return original(tuner, key, configs, run)
        check = partial(original, tuner)
        if tuning and _look_up(check, tuning.request, tuner, key, keywords, configs, run):
            return True
        if key not in tuner.cache:
            run()
        return False


def _given(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool | None:
    """Return the `cache_results` of a call, or None if it has none."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    return bool(given["cache_results"]) if "cache_results" in given else None


def _note_choice(tuner: Any, choice: bool | None) -> Any:
    """Note the program's `cache_results`. If there is none, have the tuner ask its cache."""
    vars(tuner)[_CHOICE] = choice
    has_chosen = choice is not None or "TRITON_CACHE_AUTOTUNING" in os.environ
    if not (has_chosen or tuner.cache_results or calls.knobs().runtime.interpret):
        vars(tuner).update({"cache_results": True, _TURNED_ON: True})
    return tuner


def _described(tuner: Any, key: Any, configs: Any) -> Tuning | None:
    """Describe a tuning, without the framework's key. Return None if it is not to be stored."""
    from kcache.clients.frameworks import defining_files

    with adapter.shielded():
        if not calls.has_stock_manager() or vars(tuner).get(_CHOICE) is False:
            return None
        function = calls.jit_function(tuner)
        do_bench = _do_bench_of(tuner)
        if obstacle := _obstacle(key, configs, do_bench):
            adapter.bypassed(function.__name__, obstacle, compiles=False)
            return None
        details = {
            "function": f"{function.__module__}.{function.__name__}",
            "source": str(function.src),
            "first line": str(getattr(function, "starting_line_number", "")),
            "callees": hashed(str(function.cache_key)),
            "signature": ", ".join(map(str, key)),
        }
        target = calls.driver().get_current_target()
        arch = f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
        versions = defining_files.versions([function]) or defining_files.of_the_caller()
        about = (function.__name__, adapter.version, arch, "", details, versions)
        request = ArtifactRequest(adapter.client, Kind.TUNING, "", *about)
        return Tuning(request, _TURNED_ON not in vars(tuner), do_bench or "")
    return None


def _do_bench_of(tuner: Any) -> str | None:
    """Return "" for Triton's own benchmark, the identity of another that may be kept, or None."""
    from kcache.clients.frameworks.triton import benchmarks

    stock = sys.modules["triton.runtime.autotuner"].Autotuner
    if getattr(tuner._bench, "__func__", None) is not stock._bench:
        return None
    if tuner.do_bench == calls.driver().get_benchmarker():
        return ""
    return None if _TURNED_ON in vars(tuner) else benchmarks.identity(tuner.do_bench)


def _obstacle(key: Any, configs: Any, do_bench: str | None) -> str:
    """Return why a tuning can't be kept, or ""."""
    if Adapter.is_fresh_cache:
        return "the program tunes under fresh_cache"
    if do_bench is None:
        return "its tuner has a do_bench of its own"
    if not (isinstance(configs, Sequence) and _survives_json(key, configs)):
        return "Triton can't store this tuning"
    return ""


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
    given, function = tuner.nargs | keywords, calls.jit_function(tuner)
    # Triton's key lacks the constants that are not in `key=`, though a winner may fail with others.
    variables = {parameter.name for parameter in function.params if not parameter.is_constexpr}
    constants = [f"{k}={v}" for k, v in given.items() if k not in variables and _is_plain(v)]
    whole_key = (*key, *sorted(constants))
    request = request._replace(details={**request.details, "constants": " ".join(constants)})
    with state.set(tuning=Tuning(request, is_asked_for=False)):
        if not check(whole_key, configs, benchmark):
            return False
    best = tuner.cache.pop(whole_key)
    launch = keywords | best.all_kwargs()
    try:  # `triton.heuristics` may have derived yet other constants
        if kernel := tuner.fn.run(*tuner.nargs.values(), **launch | {"warmup": True}):
            kernel._init_handles()
    except Exception:
        adapter.bypassed(request.name, "the stored tuning's winner fails here", compiles=False)
        return False
    tuner.cache[key], tuner.bench_time = best, 0.0
    tuner.pre_hook(tuner.nargs | launch, reset_only=True)  # as after a tuning: see `reset_to_zero`
    return True


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str | None | sys.modules["triton.language"].dtype)


def _survives_json(key: Any, configs: Sequence[Any]) -> bool:
    """Return whether Triton can write this tuning to its cache, and read the same back."""
    plain = sys.modules["triton"].Config
    with suppress(TypeError, ValueError):
        fields = [vars(config) for config in configs]
        read_back = [vars(plain(**each)) for each in json.loads(json.dumps([fields, key]))[0]]
        return bool(key) and read_back == fields and all(type(each) is plain for each in configs)
    return False
