"""The options of a Triton request. Each is `name=JSON`, such as `num_warps=4`.

A name in capitals is an environment variable. Libraries of bitcode are the request's binaries.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kcache.tools import ptxas
from kcache.util.errors import Cause, Uncacheable, UsageError

# The variables that the back end may be given. If it reads any other that the program has set,
# such as one that dumps the IR, the compile is left to the program: see tools/variables.py.
VARIABLES = ("DISABLE_MMA_V3", "DISABLE_MMA_V5", "DISABLE_PTXAS_OPT", "TRITON_DISABLE_LINE_INFO")
GLUON = 'language="gluon"'

# Triton derives these from the target, and only its front end reads the last three. Leaving them
# out lets a recording be built for another target.
_OF_THE_TARGET = (
    "arch",
    "supported_fp8_dtypes",
    "deprecated_fp8_dot_operand_dtypes",
    "max_num_imprecise_acc_default",
)
_HARMLESS_FOR_PTXAS = rf"{ptxas.HARMLESS_OPTION}( ({ptxas.HARMLESS_OPTION}|\d+))*"


def encode(fields: Mapping[str, object], environment: Mapping[str, str]) -> list[str]:
    """Return the options for the fields of Triton's `CUDAOptions`, and the variables that are set.

    Raise Uncacheable for a value that JSON can't hold.
    """
    values = {k: v for k, v in fields.items() if k not in (*_OF_THE_TARGET, "extern_libs")}
    values |= {name: environment[name] for name in VARIABLES if name in environment}
    try:
        return [f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in values.items()]
    except (TypeError, ValueError) as error:
        raise Uncacheable(Cause.OPTION, f"an option can't be stored: {error}") from None


def decode(options: Iterable[str]) -> dict[str, Any]:
    """Return the values by name, with tuples for lists. Raise UsageError for a malformed option."""
    values = {}
    for option in options:
        name, _, encoded = option.partition("=")
        try:
            value = json.loads(encoded)
        except (ValueError, RecursionError):
            raise UsageError(f"{option!r} is not one of Triton's options") from None
        values[name] = tuple(value) if isinstance(value, list) else value
    return values


def is_harmless(option: str) -> bool:
    """Return whether an option is known to name no file, no program and no hook."""
    ((name, value),) = decode([option]).items()
    if name in VARIABLES:
        return isinstance(value, str) and bool(re.fullmatch(r"\w*", value))
    if not re.fullmatch(r"[a-z][a-z\d_]*", name) or name in (*_OF_THE_TARGET, "extern_libs"):
        return False
    if name in ("ir_override", "instrumentation_mode"):
        return not value
    if name == "ptx_options" and value:
        return isinstance(value, str) and bool(re.fullmatch(_HARMLESS_FOR_PTXAS, value))
    items = value if isinstance(value, tuple) else (value,)
    return all(re.fullmatch(r"[\w-]*", str(item)) for item in items)
