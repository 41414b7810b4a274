"""What the generated PyTorch programs share."""

import torch

aten = torch.ops.aten


def power(x, w, count):
    for _ in range(count):
        x = x @ w
    return x


def keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[1])


def repeat_first_product(graph, count):
    for node in graph.find_nodes(op="call_function", target=aten.mm.default)[:1]:
        for _ in range(count - 1):
            with graph.inserting_before(node):
                earlier = graph.node_copy(node)
            node.update_arg(0, earlier)


class Library(torch.library.Library):
    def close(self):
        self._destroy()


class Wrapper(torch.Tensor):
    """A tensor subclass whose matrix product is its `product` method."""

    def __new__(cls, wrapped):
        return torch.Tensor._make_wrapper_subclass(cls, wrapped.shape, dtype=wrapped.dtype)

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __repr__(self):
        return "Wrapper"

    def __tensor_flatten__(self):
        return ["wrapped"], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *_):
        return cls(parts["wrapped"])

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is aten.mm.default:
            return cls(args[0].product(args[1]))
        return cls(operator(args[0].wrapped, *args[1:], **(kwargs or {})))
