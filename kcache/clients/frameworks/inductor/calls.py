"""What the patches of Inductor share: the adapter, and how to describe the graph being compiled."""

import sys
from types import MethodType
from typing import Any, NamedTuple

from kcache.clients.frameworks.adapter import Adapter
from kcache.model.request import SourceVersion

adapter = Adapter("inductor")

_SUBJECT = "_kcache_subject"  # the attribute of a tracing context that keeps its `Subject`

# The user's files that define any of this process's graphs. A kernel is tuned at its first launch,
# when its graph is no longer known, so an edit of any of these outdates a recorded tuning.
known_files: dict[SourceVersion, None] = {}


class Subject(NamedTuple):
    """The Python function that a graph was traced from."""

    name: str  # a module's class, or a function's name
    function: str  # tells it from others of that name
    versions: tuple[SourceVersion, ...]  # of the user's files that define it


def torch() -> Any:
    return sys.modules["torch"]


def subject() -> Subject:
    """Return the subject of the current graph. A backward graph has that of its forward graph."""
    if not (context := sys.modules["torch._guards"].TracingContext.try_get()):
        return Subject("graph", "", ())
    if _SUBJECT not in vars(context):
        vars(context)[_SUBJECT] = _traced(list(getattr(context, "traced_code", ())))
    known: Subject = vars(context)[_SUBJECT]
    known_files.update(dict.fromkeys(known.versions))
    return known


def _traced(codes: list[Any]) -> Subject:
    from kcache.clients.frameworks import defining_files

    module = _traced_module()
    classes = [type(module)] if module is not None else []
    versions = defining_files.versions([*codes, *classes]) or defining_files.of_the_caller()
    if not codes:
        return Subject("graph", "", versions)
    name, function = codes[0].co_name, codes[0].co_qualname
    if name == "<lambda>":
        function += f":{codes[0].co_firstlineno}"
    for kind in classes:
        # A decorator's wrapper has a name that the class lacks, and stands for `forward`.
        is_other_method = not hasattr(torch().nn.Module, name) and hasattr(kind, name)
        name = f"{kind.__name__}.{name}" if is_other_method else kind.__name__
        function = f"{kind.__module__}.{kind.__qualname__} {function}"
    return Subject(name, f"{codes[0].co_filename.rpartition('/')[2]} {function}", versions)


def _traced_module() -> object:
    """Return the `nn.Module` whose method Dynamo is tracing, or None."""
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    if not (tracer := getattr(getattr(converter, "tls", None), "current_tx", None)):
        return None
    code = tracer.f_code
    # Dynamo calls a built-in module through a function of its own, in which the module is `fn`.
    names = [*code.co_varnames[: "." in code.co_qualname], "self", "fn"]
    held = (tracer.f_locals.get(name) for name in names)
    owners = (each.__self__ if type(each) is MethodType else each for each in held)
    return next((each for each in owners if issubclass(type(each), torch().nn.Module)), None)


def arch() -> str:
    """Return the current GPU's target, or "host" if the program has not used one."""
    if not torch().cuda.is_initialized():
        return "host"
    major, minor = torch().cuda.get_device_capability()
    return f"sm_{major}{minor}"
