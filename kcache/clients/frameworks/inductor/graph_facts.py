"""What a graph shows that its key leaves out, and whether anything else can reach its compile."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from kcache.clients.frameworks.inductor import extensions
from kcache.clients.frameworks.inductor.calls import torch

_ATTENTION = re.compile(r"attention|transformer")
_ALIGNMENT = 16  # in bytes; Inductor's kernels assume it of inputs that had it


def nodes(graph: Any) -> Iterator[Any]:
    """Yield the nodes of a graph module and of its subgraphs."""
    for module in graph.modules():
        if isinstance(module, torch().fx.GraphModule):
            yield from module.graph.nodes


def targets(graph: Any) -> list[Any]:
    """Return the functions and operators that a graph calls, or passes to a higher-order one."""
    found: dict[int, Any] = {}
    for node in (node for node in nodes(graph) if node.op == "call_function"):
        values = [node.target]
        if isinstance(node.target, torch()._ops.HigherOrderOperator):
            values += filter(callable, torch().utils._pytree.tree_leaves((node.args, node.kwargs)))
        found.update((id(value), value) for value in values)
    return list(found.values())


def has_attention(graph: Any) -> bool:
    return any(_ATTENTION.search(str(getattr(x, "__name__", ""))) for x in targets(graph))


def foreign_operators(graph: Any) -> list[Any]:
    return [target for target in targets(graph) if not extensions.is_own_operator(target)]


def described_nodes(graph: Any) -> str:
    """Return each node's type, shape and strides, and how each custom operator is declared."""
    flatten = torch().utils._pytree.tree_leaves
    lines = [" ".join(map(_described, flatten(node.meta.get("val")))) for node in nodes(graph)]
    operators = foreign_operators(graph)
    declared = (f"{getattr(x, '_schema', x)} {getattr(x, 'tags', '')}" for x in operators)
    return "\n".join([*lines, *declared])


def _described(value: Any) -> str:
    if not isinstance(value, torch().Tensor):
        is_number = isinstance(value, int | float | torch().SymInt | torch().SymFloat)
        return str(value) if is_number else type(value).__name__
    is_dense = value.layout == torch().strided and not value.is_nested
    layout = f"{list(value.shape)} {value.stride()}" if is_dense else value.layout
    return f"{value.dtype} {value.device.type} {layout}"


def described_aliasing(inputs: Sequence[Any]) -> str:
    """Return which inputs share memory and at what offsets, and which are views or unaligned."""
    tensors = [x for x in inputs if isinstance(x, torch().Tensor) and x.layout == torch().strided]
    storages = [each.untyped_storage()._cdata for each in tensors]
    first = {storage: number for number, storage in reversed(list(enumerate(storages)))}
    shared = {storage for number, storage in enumerate(storages) if first[storage] != number}
    lines = []
    for tensor, storage in zip(tensors, storages, strict=True):
        offset = tensor.storage_offset()
        # Taking the remainder of a symbolic offset would add a guard.
        is_aligned = not isinstance(offset, int) or not offset * tensor.itemsize % _ALIGNMENT
        place = f"{first[storage]}+{offset}" if storage in shared else ""
        lines.append(f"{place} {is_aligned} {tensor.is_leaf} {tensor._is_view()}")
    return "\n".join(lines)


def obstacle_to_autograd(
    graph: Any, inputs: Sequence[Any], decompositions: Any, compilers: Sequence[object]
) -> str:
    """Return what could reach AOTAutograd's trace of Dynamo's graph from outside its key, or "".

    This is an allow-list: plain inputs, PyTorch's own functions, and no code plugged into PyTorch.
    """
    if torch()._functorch.config.bypass_autograd_cache_key:
        return "its key may be random"
    for value in inputs:
        if not _is_plain_input(value):
            return f"it takes a {type(value).__name__}"
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, torch().fx.GraphModule) else ():
            if not _is_allowed(module, node):
                return f"it calls {getattr(node.target, '__name__', node.target)}"
    operators = foreign_operators(graph)
    for code in operators or extensions.foreign(targets(graph)):
        return f"it calls {getattr(code, '__name__', type(code).__name__)}"
    for code in extensions.of_inductor() or extensions.of_autograd(decompositions, compilers):
        name = code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)
        return f"the program has plugged {name} into PyTorch"
    return ""


def _is_plain_input(value: object) -> bool:
    fake = sys.modules["torch._subclasses.fake_tensor"].FakeTensor
    symbols = (torch().SymInt, torch().SymFloat, torch().SymBool)
    tensors = (torch().Tensor, torch().nn.Parameter, fake)
    return value is None or type(value) in (int, float, bool, *symbols, *tensors)


def _is_allowed(module: Any, node: Any) -> bool:
    has_policy = "_checkpoint_context_fn" in module.meta  # a function that chooses what to save
    if node.op == "call_module" or node.meta.get("is_wrapped") or has_policy:
        return False
    if node.op == "get_attr":
        value = torch().fx.graph_module._get_attr(module, node.target)
        return isinstance(value, torch().fx.GraphModule) or _is_plain_input(value)
    if node.op == "call_function" and _may_be_any_code(node.target):
        return False
    with suppress(Exception):  # PyTorch's own list, which it does not apply to subgraphs
        sys.modules["torch._functorch._aot_autograd.autograd_cache"].check_node_safe(node)
        return True
    return False


def _may_be_any_code(target: Any) -> bool:
    """Return whether PyTorch's own list accepts a function although its code is not PyTorch's.

    That is another library's built-in function, or a kernel or a function in a side table.
    """
    if isinstance(target, torch()._ops.HigherOrderOperator):
        return bool(re.search(r"triton|flat_apply|leaf|torchbind|effects", target.__name__))
    package = str(getattr(target, "__module__", None) or "torch").partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names
