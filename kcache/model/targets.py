"""GPU targets: `sm_90` for machine code, `compute_90` for PTX and LTO IR."""

import re
from collections.abc import Iterable

from kcache.util.errors import UsageError, suggestion

NATIVE = "native"
EMITS = ("cubin", "ptx", "ltoir")
BOTH = "cubin+ptx"  # an output kind for a caller that chooses between the two after compiling
# The output kind of a link step, which records only that the linker accepted the inputs. For PTX,
# adding the input is most of the linker's work.
ADDED = "added"
DEFAULT = "compute_00"  # for a call that names no target, and so gets the compiler's own choice

_TARGET = re.compile(r"(sm|compute)?[_-]?(?:(\d{2,3})|(\d{1,2})\.(\d))([af]?)(\+ptx)?", re.ASCII)
_AS_NVRTC_WRITES_IT = re.compile(r"(sm|compute)_(\d{2,3})([af]?)", re.ASCII)


def parse(spellings: str | float | Iterable[str]) -> tuple[str, ...]:
    """Return the canonical targets in a list such as `90`, `8.0;9.0+PTX` or `sm_90a,native`."""
    targets = []
    listed = [spellings] if isinstance(spellings, str | int | float) else spellings
    for word in re.findall(r"[^\s,;]+", ",".join(map(str, listed))):
        if word.lower() == NATIVE:
            targets.append(NATIVE)
        elif match := _TARGET.fullmatch(word.lower()):
            kind, digits, major, minor, variant, with_ptx = match.groups()
            version = f"{digits or major + minor}{variant}"
            targets.append(f"{kind or 'sm'}_{version}")
            if with_ptx:
                targets.append(f"compute_{version}")
        else:
            raise UsageError(f"{word!r} is not a target; write sm_90, 9.0, compute_90 or native")
    return tuple(dict.fromkeys(targets))


def combined(given: Iterable[str]) -> str:
    """Return the target that NVRTC derives from the values of one or more `-arch` options.

    It takes the last number, `sm` if any value has it, and the suffix `a`, or else `f`, if any has
    it. Raise UsageError if there is no value, or one is not written like sm_90 or compute_90.
    """
    matches = [_AS_NVRTC_WRITES_IT.fullmatch(target) for target in given]
    parts = [match.groups() for match in matches if match]
    if not parts or len(parts) < len(matches):
        raise UsageError("the options name no target that kcache knows")
    kinds, numbers, suffixes = zip(*parts, strict=True)
    kind = "sm" if "sm" in kinds else "compute"
    return f"{kind}_{numbers[-1]}{min(filter(None, suffixes), default='')}"


def suffix(target: str) -> str:
    """Return the a of sm_90a (one capability only), the f of sm_100f (one family), or ""."""
    return target[len(target.rstrip("af")) :]


def fixed_target(target: str) -> str:
    """Return the target that a recording must keep, or "" if `warm` may choose any target.

    DEFAULT is kept, and so is a target with a suffix, as `sm_`: compute_90a gives sm_90a.
    """
    if target == DEFAULT:
        return target
    return f"sm_{target.partition('_')[2]}" if suffix(target) else ""


def with_output(target: str, emit: str | None) -> tuple[str, str]:
    """Return (target, output kind), with the target's prefix changed to suit the kind `emit`.

    Without `emit`, sm_90 gives a cubin and compute_90 PTX. Raise UsageError for an unknown kind, or
    a cubin for a `compute_` target.
    """
    kind, version = target.split("_")
    emit = emit or ("ptx" if kind == "compute" else "cubin")
    if emit in (BOTH, ADDED):
        return f"sm_{version}", emit
    if emit not in EMITS:
        raise UsageError(f"can't emit {emit!r}; {suggestion(emit, EMITS)}")
    if emit == "cubin" and kind == "compute":
        raise UsageError(f"{target} gives PTX, not a cubin; use sm_{version}")
    return (target if emit == "cubin" else f"compute_{version}"), emit


def number(target: str) -> int:
    """Return the compute capability: 90 for sm_90, sm_90a and compute_90."""
    return int(target.split("_")[1].rstrip("af"))


def runs_on(target: str, capability: int) -> bool:
    """Return whether a GPU of this compute capability can load code for `target`."""
    built = number(target)
    if target.endswith("a"):
        return built == capability
    if target.startswith("compute") and not target.endswith("f"):
        return built <= capability
    return built // 10 == capability // 10 and built <= capability


def retargeted(target: str, to: str) -> str | None:
    """Return `target` with the compute capability of `to`, keeping its prefix and suffix.

    DEFAULT stays DEFAULT. Otherwise return None if `to` is DEFAULT, or if `target` has a suffix and
    can't run on `to`.
    """
    if DEFAULT in (target, to):
        return DEFAULT if target == DEFAULT else None
    if suffix(target) and not runs_on(target, number(to)):
        return None
    return f"{target.partition('_')[0]}_{number(to)}{suffix(target)}"
