"""Read a manifest: `kcache.toml`, or `[tool.kcache]` in `pyproject.toml`."""

import glob
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kcache.inputs import kernel
from kcache.inputs.kernel import Kernel, KernelSpec
from kcache.model import targets
from kcache.util import text
from kcache.util.errors import UsageError, suggestion

MAX_KERNELS = 20_000

_LISTS = ("arch", "include", "options", "name_expressions", "recordings")
HOW_TO_RECORD = "`kcache run --record app.jsonl -- {}`, then `kcache warm app.jsonl`"
_SHARED = {
    **dict.fromkeys(_LISTS[:-1], list),
    "defines": dict,
    "matrix": dict,
    "emit": str,
    "backend": str,
    "cupy_defaults": bool,
}
_PER_KERNEL = _SHARED | {"source": str, "name": str}
_TYPE_NAMES = {list: "a list", dict: "a table", str: "a string", bool: "true or false"}
_SCALARS = (str, int, float, bool)


def find(folder: str) -> str:
    """Like `nearest`, but raise UsageError if there is none."""
    if path := nearest(folder):
        return path
    raise UsageError(
        "no kcache.toml or [tool.kcache] here or above; name a manifest or recording.\n"
        f"For a program's kernels: {HOW_TO_RECORD.format('python app.py')}\n"
        "For one file: `kcache build kernel.cu`"
    )


def nearest(folder: str) -> str:
    """Return the path of the nearest manifest in `folder` or above it, or "" if there is none."""
    for parent in (Path(folder), *Path(folder).parents):
        if (own := parent / "kcache.toml").exists():
            return str(own)
        if (project := parent / "pyproject.toml").is_file() and "kcache" in _tools(str(project)):
            return str(project)
    return ""


def _tools(path: str) -> dict[str, Any]:
    tools = text.read_toml(path).get("tool")
    return tools if isinstance(tools, dict) else {}


def _document(path: str) -> dict[str, Any]:
    document = text.read_toml(path)
    if "tool" in document or os.path.basename(path) == "pyproject.toml":
        document = _tools(path).get("kcache", {})
    try:
        return _checked(document, {"defaults": dict, "kernel": list, "recordings": list})
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def recordings(path: str) -> tuple[str, ...]:
    names = _document(path).get("recordings", ())
    return tuple(text.absolute(name, os.path.dirname(path)) for name in names)


def default_targets(path: str) -> tuple[str, ...]:
    """Return the targets in `[defaults]`. Call `read` first, which validates them."""
    return targets.parse(_document(path).get("defaults", {}).get("arch", ()))


def read(path: str) -> list[KernelSpec]:
    """Validate a manifest, and return a spec for each source file and matrix combination in it.

    The kernels of the recordings that it names are not included.
    """
    document, where = _document(path), "[defaults]: "
    try:
        defaults = _checked(document.get("defaults", {}), _SHARED)
        targets.parse(defaults.get("arch", ()))
        specs: list[KernelSpec] = []
        for number, table in enumerate(document.get("kernel", []), 1):
            where = f"kernel {number}: "
            merged = _merged(defaults, _checked(table, _PER_KERNEL))
            specs += _expanded(merged, os.path.dirname(path), MAX_KERNELS - len(specs))
    except UsageError as error:
        raise UsageError(f"{path}: {where}{error}") from None
    if not specs and not document.get("recordings"):
        section = "tool.kcache.kernel" if path.endswith("pyproject.toml") else "kernel"
        raise UsageError(f"{path} lists no kernels; add a [[{section}]] with a source")
    return specs


def _check(table: object, schema: dict[str, Any]) -> None:
    if not isinstance(table, dict):
        raise UsageError(f"{table!r} is not a table")
    for key, value in table.items():
        if key not in schema:
            raise UsageError(f"unknown key {key!r}; {suggestion(key, schema)}")
        if not isinstance(value, schema[key]):
            hint = ", written [[kernel]]" if key == "kernel" else ""
            raise UsageError(f"{key!r} must be {_TYPE_NAMES[schema[key]]}{hint}")


def _checked(table: Any, schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(table, dict):  # a single value is accepted in place of a list
        table = {k: [v] if k in _LISTS and isinstance(v, _SCALARS) else v for k, v in table.items()}
    _check(table, schema)
    for key in _LISTS:
        if not all(isinstance(v, _SCALARS if key == "arch" else str) for v in table.get(key, [])):
            raise UsageError(f"{key!r} must be a list of strings")
    for name, value in table.get("defines", {}).items():
        if not isinstance(value, _SCALARS):
            raise UsageError(f"'defines.{name}' must be one value; several go in 'matrix'")
    for name, values in table.get("matrix", {}).items():
        is_list = isinstance(values, list) and all(isinstance(v, _SCALARS) for v in values)
        if not is_list or not values:
            raise UsageError(f"'matrix.{name}' must be a list of one or more values")
        if name in table.get("defines", {}):
            raise UsageError(f"{name!r} is in both 'defines' and 'matrix'")
    if (emit := table.get("emit", "cubin")) not in targets.EMITS:
        raise UsageError(f"'emit' can't be {emit!r}; {suggestion(emit, targets.EMITS)}")
    return dict(table)


def _merged(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | own
    merged["include"] = own.get("include", []) + defaults.get("include", [])
    for key in ("options", "name_expressions"):
        merged[key] = defaults.get(key, []) + own.get(key, [])
    own_defines = own.get("defines", {})
    merged["defines"] = defaults.get("defines", {}) | own_defines
    inherited = {k: v for k, v in defaults.get("matrix", {}).items() if k not in own_defines}
    merged["matrix"] = inherited | own.get("matrix", {})
    return merged


def _expanded(table: dict[str, Any], base: str, room: int) -> Iterator[KernelSpec]:
    """Yield a spec for each source file and matrix combination of one `[[kernel]]` table.

    Paths start at the folder `base`. Raise UsageError if there would be more than `room` specs.
    """
    if not table.get("source"):
        raise UsageError("'source' is missing")
    files, matrix = _files(table.pop("source"), base), table.pop("matrix")
    if (count := len(files) * math.prod(map(len, matrix.values()))) > room:
        raise UsageError(f"{count:,} builds go beyond a manifest's limit of {MAX_KERNELS:,}")
    table["defines"] = {k: v for k, v in table["defines"].items() if k not in matrix}
    for file in files:
        spec = kernel.read(Kernel(Path(file), **table), base)
        for values in itertools.product(*matrix.values()):
            yield spec.with_defines(dict(zip(matrix, values, strict=True)))


def _files(source: str, base: str) -> list[str]:
    """Return the files that `source`, a path or a glob, names from the folder `base`.

    An existing name is never taken as a glob. Raise UsageError if a glob matches no file.
    """
    if not any(mark in source for mark in "*?[") or os.path.lexists(os.path.join(base, source)):
        return [source]
    for pattern in (source, source.replace("[", "[[]")):
        matches = glob.glob(pattern, root_dir=base, recursive=True)
        if files := sorted(name for name in matches if not os.path.isdir(os.path.join(base, name))):
            return files
    raise UsageError(f"{source!r} matches no file in {base}")
