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

# The compute capabilities of common GPUs.
GPUS = {
    name: capability
    for capability, names in {
        70: "V100 V100S",
        75: "T4 RTX2080",
        80: "A30 A100 A800",
        86: "A2 A10 A10G A16 A40 A4000 A5000 A6000 RTXA6000 RTX3060 RTX3070 RTX3080 RTX3090",
        89: "L4 L20 L40 L40S RTX4060 RTX4070 RTX4080 RTX4090",
        90: "H20 H100 H200 H800 GH200",
        100: "B100 B200 GB200",
        103: "B300 GB300",
        120: "RTX5060 RTX5070 RTX5080 RTX5090 RTXPRO6000",
        121: "GB10",
    }.items()
    for name in names.split()
}

_EXAMPLES = "sm_90, 9.0, compute_90, H100 or native"
_TARGET = r"(?a)(sm|compute)?[_-]?(?:(\d{2,3})|(\d{1,2})\.(\d))([af]?)(\+ptx)?"
_AS_NVRTC_WRITES_IT = re.compile(r"(sm|compute)_(\d{2,3})([af]?)", re.ASCII)


def parse(spellings: str | float | Iterable[str]) -> tuple[str, ...]:
    """Return the canonical targets in a list such as `90`, `8.0;9.0+PTX` or `H100,native`."""
    targets = []
    listed = [spellings] if isinstance(spellings, str | int | float) else spellings
    joined = re.sub(r"(?i)\bRTX[ _-]*(PRO)?[ _-]*", r"RTX\1", ",".join(map(str, listed)))
    for word in re.findall(r"[^\s,;]+", joined):
        if gpu := GPUS.get(word.upper().partition("-")[0]):  # as in A100-SXM4-80GB
            targets.append(f"sm_{gpu}")
        elif word.lower() == NATIVE:
            targets.append(NATIVE)
        elif match := re.fullmatch(_TARGET, word.lower()):
            kind, digits, major, minor, variant, with_ptx = match.groups()
            version = f"{digits or major + minor}{variant}"
            targets.append(f"{kind or 'sm'}_{version}")
            if with_ptx:
                targets.append(f"compute_{version}")
        else:
            raise UsageError(f"{word!r} is not a target; write {_EXAMPLES}")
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
