"""GPU targets: `sm_90` for machine code, `compute_90` for PTX and LTO IR."""

import re
from collections.abc import Iterable

from kcache.util.errors import UsageError, suggestion

NATIVE = "native"
EMITS = ("cubin", "ptx", "ltoir")
BOTH = "cubin+ptx"  # for a caller who says only afterwards which it wants
ADDED = "added"  # only that a linker takes these inputs, which for PTX is most of its work
DEFAULT = "compute_00"  # for a call that names no target, and so gets the compiler's own choice

_TARGET = re.compile(r"(sm|compute)?[_-]?(?:(\d{2,3})|(\d{1,2})\.(\d))([af]?)(\+ptx)?", re.ASCII)
_AS_NVRTC_WRITES_IT = re.compile(r"(sm|compute)_(\d{2,3})([af]?)", re.ASCII)


def parse(spellings: str | float | Iterable[str]) -> tuple[str, ...]:
    """The canonical targets in `90`, `8.0;9.0+PTX`, `sm_90a,native` and their like."""
    targets = []
    joined = (
        str(spellings)
        if isinstance(spellings, str | int | float)
        else ",".join(map(str, spellings))
    )
    for word in re.findall(r"[^\s,;]+", joined):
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
    """What NVRTC makes of several `-arch`: the last number, and the most specific of the rest."""
    matches = [_AS_NVRTC_WRITES_IT.fullmatch(target) for target in given]
    parts = [match.groups() for match in matches if match]
    if not parts or len(parts) < len(matches):
        raise UsageError("the options name no target that kcache knows")
    kinds, numbers, suffixes = zip(*parts, strict=True)
    kind = "sm" if "sm" in kinds else "compute"
    return f"{kind}_{numbers[-1]}{min(filter(None, suffixes), default='')}"


def suffix(target: str) -> str:
    """The a of sm_90a or the f of sm_100f, which tie code to one GPU or to one family."""
    return target[len(target.rstrip("af")) :]


def own(target: str) -> str:
    """As a recording keeps a target that does not follow the GPU. Empty for all others."""
    if target == DEFAULT:
        return target
    return f"sm_{target.partition('_')[2]}" if suffix(target) else ""


def with_output(target: str, emit: str | None) -> tuple[str, str]:
    """The target and the kind of output, each settled by the other."""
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
    """90 for sm_90, sm_90a and compute_90."""
    return int(target.split("_")[1].rstrip("af"))


def runs_on(target: str, capability: int) -> bool:
    """Whether a GPU of this compute capability can load code for `target`."""
    built = number(target)
    if target.endswith("a"):
        return built == capability
    if target.startswith("compute") and not target.endswith("f"):
        return built <= capability
    return built // 10 == capability // 10 and built <= capability


def moved(target: str, to: str) -> str | None:
    """A target of the same kind, for the GPU of another. None if its suffix ties it to others."""
    if DEFAULT in (target, to):
        return DEFAULT if target == DEFAULT else None
    if suffix(target) and not runs_on(target, number(to)):
        return None
    return f"{target.partition('_')[0]}_{number(to)}{suffix(target)}"
