"""What the patches of Triton share: the call that is under way, and how to describe it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from kcache.clients.frameworks.adapter import Adapter
from kcache.clients.patching import ThreadState
from kcache.model.artifact import ArtifactRequest, Kind, hashed

adapter = Adapter("triton")

_LISTED_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "debug", "enable_fp_fusion")


class Compile:
    """One call of `triton.compile`, and what its cache manager has learnt."""

    def __init__(self, source: Any, target: Any, options: Any) -> None:
        self.source, self.target, self.options = source, target, options
        self.files: dict[str, bytes] | None = None  # the whole kernel, once it is known
        self.at_end = ExitStack()


class _State(ThreadState):
    compile: Compile | None = None
    tuning: ArtifactRequest | None = None  # the tuner that is looking, but without its key
    # Set while tuner.py compiles ahead: takes over `triton.compile`, given the real one.
    divert: Callable[..., Any] | None = None
    launcher_lock = ExitStack()


state = _State()


def knobs() -> Any:
    return sys.modules["triton.knobs"]


def is_serving() -> bool:
    """Return False, and stand aside, if the user has chosen a cache manager."""
    chosen = knobs().cache.manager_class
    if chosen in (None, sys.modules["triton.runtime.cache"].FileCacheManager):
        return True
    adapter.stand_aside(f"the program has a cache manager of its own, {chosen.__name__}")
    return False


def current_target() -> Any:
    return sys.modules["triton.runtime"].driver.active.get_current_target()


def arch_of(target: Any) -> str:
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def describe(function: Any) -> dict[str, str]:
    """Return the details of a `@triton.jit` function that are in Triton's keys."""
    return {
        "source": str(getattr(function, "src", "")),
        "first line": str(getattr(function, "starting_line_number", "")),
        "callees": hashed(str(getattr(function, "cache_key", ""))),
    }


def kernel_request(key: str, name: str, call: Compile) -> ArtifactRequest:
    source, options = call.source, dict(call.options or {})
    details = {"options": ", ".join(f"{k}={options[k]}" for k in _LISTED_OPTIONS if k in options)}
    if function := getattr(source, "fn", None):  # which a file of IR lacks
        names = function.arg_names
        constants = ((names[at[0]], value) for at, value in source.constants.items())
        types = (f"{k}: {v}" for k, v in source.signature.items() if v != "constexpr")
        aligned = (names[at[0]] for at, attributes in source.attrs.items() if attributes)
        details |= describe(function) | {
            "signature": ", ".join(types),
            "constants": " ".join(f"{k}={getattr(v, '__name__', v)}" for k, v in constants),
            "alignment": ", ".join(aligned),
        }
    arch, defines = arch_of(call.target or current_target()), details.get("constants", "")
    return ArtifactRequest(
        adapter.client, Kind.KERNEL, key, name, adapter.version, arch, defines, details
    )


def is_debugging(call: Compile) -> bool:
    """Return whether the user has asked Triton to compile anyway, or to dump or override the IR."""
    switches = knobs().compilation
    is_overridden = switches.override or dict(call.options or {}).get("ir_override")
    return bool(is_overridden or switches.always_compile or switches.dump_ir)
