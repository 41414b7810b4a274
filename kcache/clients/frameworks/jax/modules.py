"""What the text of a StableHLO module says about its executable."""

import math
import re
from typing import Any

from kcache.clients.frameworks import artifacts, defining_files
from kcache.model.request import SourceVersion

_MOST_PRINTED = 32  # elements; the text leaves out any larger array, unless they are all equal
_ARRAY = re.compile(
    r'stablehlo\.constant"?\W.*?(dense<[\["].*?|dense_resource<.*?)> : tensor<(\S+)>'
)
_PLACE = re.compile(r'(?m)^(#loc\d*) = loc\("([^"]+)":(\d+)')
_FRAME = re.compile(r'(?m)^#loc\d* = loc\("([^"]+)"\((#loc\d*)\)\)')
# XLA calls Python while it compiles these, through an address that is part of the key.
_CALLS_PYTHON = {
    "@CustomSPMDPartitioning": "custom_partitioning runs Python while XLA compiles",
    "@InspectSharding": "it inspects shardings while XLA compiles",
}


class Text:
    """A module, printed with its locations and without its large arrays."""

    def __init__(self, module: Any) -> None:
        self._text: str = module.operation.get_asm(
            large_elements_limit=_MOST_PRINTED, enable_debug_info=True
        )
        places = {name: (file, line) for name, file, line in _PLACE.findall(self._text)}
        frames = _FRAME.findall(self._text)
        # The function, file and line of each of the program's frames that made an operation.
        self._frames = [(name, *places[place]) for name, place in frames if place in places]

    @property
    def obstacle(self) -> str:
        """Why the executable must be compiled each time, or ""."""
        return next((why for call, why in _CALLS_PYTHON.items() if call in self._text), "")

    @property
    def has_data(self) -> bool:
        """Whether the program's arrays are among the module's constants."""
        arrays = set(_ARRAY.findall(self._text))
        is_left_out = any(values.startswith("dense_resource") for values, _ in arrays)
        return is_left_out or artifacts.is_data([_bytes_of(kind) for _, kind in arrays])

    def versions(self) -> tuple[SourceVersion, ...]:
        """Return the hashes of the user's files that define the module."""
        frames = dict.fromkeys((file, name) for name, file, _ in self._frames)
        functions = filter(None, (defining_files.function_at(*each) for each in frames))
        return (
            defining_files.versions(functions, (x for x, _ in frames))
            or defining_files.of_the_caller()
        )

    def function(self, name: str) -> str:
        """Return where the function behind the module `name` is, to tell it from its namesakes."""
        for function, file, line in self._frames:
            own_name = function.rpartition(".")[2]
            if name.strip("_") == "jit_" + re.sub(r"\W", "_", own_name).rstrip("_"):
                place = f":{line}" if own_name == "<lambda>" else ""
                return f"{file.rpartition('/')[2]} {function}{place}"
        return ""


def _bytes_of(kind: str) -> int:
    """Return the size of a tensor type such as `4x2xui32`."""
    shape = re.match(r"(?:\d+x)*", kind)
    assert shape
    bits = re.search(r"\d+", kind[shape.end() :])
    size = math.prod(map(int, shape[0].split("x")[:-1])) * math.ceil(
        int(bits[0] if bits else 64) / 8
    )
    return 2 * size if "complex" in kind else size
