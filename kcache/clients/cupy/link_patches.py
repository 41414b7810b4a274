"""The patches for the link that CuPy has the driver do, after a compile with -dc."""

import functools
import sys
from typing import Any

from kcache.clients.cupy.handler import Handler
from kcache.clients.cupy.routing import cupy_compiler, route, wrap
from kcache.clients.fallback import Declined
from kcache.model.reasons import Bypass


def patch(handler: Handler) -> None:
    compiler, functions = cupy_compiler(), sys.modules["cupy.cuda.function"]

    class Functions:
        """That module as the compiler's sees it. To all others it stays as it is."""

        def __getattr__(self, name: str) -> Any:
            if name == "LinkState" and route.compiled:
                return functools.partial(_LinkState, handler, functions.LinkState)
            return getattr(functions, name)

    compiler.function = Functions()

    @wrap(compiler, "_get_cudadevrt_path")
    def device_runtime(original: Any) -> Any:
        return "" if route.compiled else original()  # a stored link does not need the file


class _LinkState:
    """Takes the place of the driver's linker, for code that kcache has just answered with."""

    def __init__(self, handler: Handler, by_the_driver: Any) -> None:
        self._handler = handler
        self._by_the_driver = by_the_driver

    def add_ptr_data(self, *arguments: Any) -> None:
        self._code = arguments

    def add_ptr_file(self, _: str) -> None:
        pass

    def complete(self) -> Any:
        compiled, route.compiled = route.compiled, None
        if compiled and (linked := self._handler.link(compiled)):
            return linked
        self._handler.bypassed(Declined(Bypass.DEVICE_LINKING))
        state = self._by_the_driver()
        state.add_ptr_data(*self._code)
        state.add_ptr_file(cupy_compiler()._get_cudadevrt_path())
        return state.complete()
