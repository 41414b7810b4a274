"""Compile a tuner's configurations at once, before it benchmarks them in turn.

Each front end runs on the tuner's own thread, as it would anyway. Other threads only wait for the
service's workers and for gcc, so the program's warning filters and current device stay as they are.
"""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.triton import calls
from kcache.clients.frameworks.triton.calls import state
from kcache.clients.frameworks.triton.compiles import Compile

_MOST_WAITING = 64  # threads, each with a connection to the service


class _Collected(BaseException):
    """Ends a launch at the point where it would compile."""


def compiled(
    tuner: Any, configs: Sequence[Any], args: Sequence[Any], meta: dict[str, Any]
) -> dict[object, Compile | Exception]:
    """Compile the configurations. Return each `Compile` or its exception, by its identity.

    The tuner then finishes them one at a time, so its errors and launches come in the usual order.
    This waits for all, since a compile beside a benchmark would distort its timings.
    """
    has_cores = len(os.sched_getaffinity(0)) > 1
    if (
        len(configs) < 2
        or not (has_cores and components().settings.look_ahead)
        or _is_hooked(tuner)
    ):
        return {}
    started: dict[object, Compile | Exception] = {}
    threads: list[threading.Thread] = []

    def collect(call: Compile) -> None:
        if call.has_served_stages and call.identity not in started:
            try:
                call.start()
            except Exception as error:
                started[call.identity] = error
                raise _Collected from None
            started[call.identity] = call
            if len(threads) >= _MOST_WAITING:
                threads.pop(0).join()
            thread = threading.Thread(target=_resolve, args=(call, not threads), daemon=True)
            thread.start()  # at a process limit this raises, and `finish` resolves the call
            threads.append(thread)
        raise _Collected

    for config in configs:
        if not config.pre_hook:  # which may change the arguments, and so the kernel
            with state.set(divert=collect), suppress(_Collected, Exception):
                tuner.fn.run(*args, **meta | config.all_kwargs() | {"warmup": True})
    for thread in threads:
        thread.join()
    return started


def _resolve(call: Compile, is_first: bool) -> None:
    """Resolve a call. Up to Triton 3.7, gcc builds a launcher, which the configurations share."""
    call.resolve()
    has_launchers = hasattr(sys.modules.get("triton.backends.nvidia.driver"), "make_launcher")
    if is_first and has_launchers and not calls.knobs().build.impl:
        with state.set(is_ahead=True), suppress(Exception):  # which a launch will meet again
            call.build_launcher()
        state.launcher_lock.close()


def finished(started: dict[object, Compile | Exception], call: Compile) -> Any:
    """Finish the call, or the equal one that was started ahead, or raise what that one raised."""
    ahead = started.pop(call.identity, call) if started else call
    if isinstance(ahead, Exception):
        raise ahead
    return ahead.finish()


def _is_hooked(tuner: Any) -> bool:
    """Return whether the program has hooks that would notice compiles in another order."""
    knobs, asynchronous = calls.knobs(), sys.modules.get("triton.runtime._async_compile")
    return bool(
        tuner.user_defined_pre_hook
        or getattr(calls.jit_function(tuner), "pre_run_hooks", True)
        or knobs.runtime.jit_cache_hook
        or knobs.compilation.listener
        or (asynchronous and asynchronous.active_mode.get())
        or not calls.has_stock_manager()
    )
