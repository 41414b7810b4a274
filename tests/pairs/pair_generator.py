"""Seeded pairs of programs that differ in one thing, for Triton, torch.compile and JAX.

A program is a few stages. Each stage puts a number somewhere that a compiler may see it, and gets
that number from a literal, a global, another module, a default or a variable. The second program
of a pair has another number in one stage. In the templates, V is the number and N the stage's name.
"""

import re
from textwrap import dedent, indent
from typing import NamedTuple


class Stage(NamedTuple):
    definitions: str = ""  # at the top of the main module
    step: str = "pass"  # a statement in the compiled function
    around: str = "nullcontext()"  # a context manager around the whole call
    before: str = "pass"  # a statement before the call
    may_compile: bool = False  # it is a bypass for some numbers, so it need not hit


class Program(NamedTuple):
    files: dict
    variables: dict


class Pair(NamedTuple):
    name: str  # of the main module and of the compiled function
    change: str
    must_hit: bool
    first: Program
    second: Program


# Where a number comes from: an expression, and lines for the main module and for a helper module.
SOURCES = {
    "literal": ("{number}", "", ""),
    "global": ("N_VALUE", "N_VALUE = constant({number})", ""),
    "attribute": ("helper.N_VALUE", "", "N_VALUE = constant({number})"),
    "imported": ("N_VALUE", "from {helper} import N_VALUE", "N_VALUE = constant({number})"),
    "class": ("helper.N_Limits.VALUE", "", "class N_Limits:\n    VALUE = constant({number})"),
    "default": ("helper.N_value()", "", "@pure\ndef N_value(v={number}):\n    return v"),
    "variable": ("helper.N_VALUE", "", "N_VALUE = constant(int(os.environ['N']))"),
}

TRITON = {
    "constant": Stage(step="x = x * V"),
    "helper": Stage("@triton.jit\ndef N(x):\n    return x + V", "x = N(x)"),
    "nested helper": Stage(
        "@triton.jit\ndef N_inner(x):\n    return x - V\n"
        "@triton.jit\ndef N(x):\n    return N_inner(x) * x",
        "x = N(x)",
    ),
    "branch": Stage(step="if V == 2:\n    x = tl.exp(x)"),
    "loop": Stage(step="for _ in tl.static_range(V):\n    x = x * x + 1"),
    "libdevice": Stage(step="x = libdevice.pow(x, x + V)"),
    "reduction": Stage(step="x = x + tl.sum(x * V)"),
    "warps": Stage(before="options['num_warps'] = 1 << int(plain(V))"),
    "fusion": Stage(step="x = x * x + 2", before="options['enable_fp_fusion'] = plain(V) == 2"),
    "ptxas option": Stage(before="options['ptx_options'] = f'-O{plain(V)}'"),
    "target": Stage(before="target = GPUTarget('cuda', (80, 90, 100)[plain(V) - 1], 32)"),
    "line info": Stage(around="variable('TRITON_DISABLE_LINE_INFO', plain(V) == 2)"),
    "binary only": Stage(around="variable('TRITON_STORE_BINARY_ONLY', plain(V) == 2)"),
    "ptxas optimizer": Stage(around="variable('DISABLE_PTXAS_OPT', plain(V) == 2)"),
    "hooked stage": Stage(
        "def N(*args, real=CUDABackend.make_ptx):\n    return real(*args) + f'// {plain(V)}'",
        around="patch.object(CUDABackend, 'make_ptx', N) if plain(V) > 1 else nullcontext()",
        may_compile=True,
    ),
}
TRITON_START = """
import re, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.language.extra import libdevice
constant, pure = tl.constexpr, triton.constexpr_function
"""
TRITON_MAIN = """
@triton.jit
def {name}(data):
    x = tl.load(data + tl.arange(0, 128)) + {size}
{steps}
    tl.store(data + tl.arange(0, 128), x)

def run():
    options, target = {{}}, GPUTarget("cuda", 90, 32)
{before}
    with {around}:
        source = triton.compiler.ASTSource({name}, {{"data": "*fp32"}})
        kernel = triton.compile(source, target, options)
    # A debug build holds the random name of ptxas's input.
    cubin = re.sub(rb"tmp\\w{{8}}\\.ptx", b"", kernel.asm["cubin"])
    return dict(kernel.asm, cubin=cubin), kernel.metadata, kernel.hash
"""

# Most stages only multiply by a matrix, for which Inductor needs no C++.
CUSTOM_OP = """
@torch.library.custom_op("N::op", mutates_args=())
def N(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return {forward}
N.register_fake(lambda x, w: {fake})
N.register_autograd(lambda ctx, grad: ({backward}, None), setup_context=keep)
"""
INDUCTOR = {
    "helper": Stage("def N(x, w):\n    return power(x, w, V)", "x = N(x, w)"),
    "op": Stage(
        CUSTOM_OP.format(forward="power(x, w, V)", fake="x.new_empty(x.shape)", backward="grad"),
        "x = N(x, w)",
    ),
    "backward": Stage(
        CUSTOM_OP.format(
            forward="x @ w",
            fake="x.new_empty(x.shape)",
            backward="power(grad, ctx.saved_tensors[0], V)",
        ),
        "x = N(x, w)",
    ),
    "fake": Stage(
        CUSTOM_OP.format(
            forward="(x @ w).t().contiguous().t() if V == 2 else x @ w",
            fake="x.new_empty(x.shape[::-1]).t() if V == 2 else x.new_empty(x.shape)",
            backward="grad",
        ),
        "x = N(x, w) @ w",
    ),
    "composite op": Stage(
        "N = torch.library.Library('N', 'DEF')\nN.define('op(Tensor x, Tensor w) -> Tensor')\n"
        "N.impl('op', lambda x, w: power(x, w, V), 'CompositeImplicitAutograd')",
        "x = torch.ops.N.op(x, w)",
    ),
    "autograd function": Stage(
        "class N(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda x, w: x @ w)\n"
        "    setup_context = staticmethod(keep)\n"
        "    @staticmethod\n    def backward(ctx, grad):\n"
        "        return power(grad, ctx.saved_tensors[0], V), None",
        "x = N.apply(x, w)",
    ),
    "opaque function": Stage(
        "@torch.compiler.allow_in_graph\ndef N(x, w):\n    return power(x, w, V)",
        "x = checkpoint(lambda t: N(t, w), x, use_reentrant=False)",
    ),
    "decomposition": Stage(
        step="x = x @ w + x.detach().sinh()",
        around="patch.dict(select_decomp_table(), {aten.sinh.default: lambda t: t * V})",
    ),
    "replaced function": Stage(
        step="x = torch.nn.functional.selu(x) @ w",
        around="patch.object(torch, 'selu', lambda t: power(t, t[:4].detach(), V))",
    ),
    "subclass": Stage(
        "class N(Wrapper):\n    def product(self, w):\n        return power(self.wrapped, w, V)",
        "x = x @ w",
        before="x = N(x.detach())",
    ),
    "pass": Stage(
        "class N(CustomGraphPass):\n    def __call__(self, graph):\n"
        "        repeat_first_product(graph, V)\n    def uuid(self):\n        return 1",
        "x = x @ w",
        around="torch._inductor.config.patch(post_grad_custom_pre_pass=N())",
    ),
    "pass that reads a variable": Stage(
        "class N(CustomGraphPass):\n    def __call__(self, graph):\n"
        "        repeat_first_product(graph, int(os.getenv('N' + '_COUNT')))\n"
        "    def uuid(self):\n        return 1",
        "x = x @ w",
        around="torch._inductor.config.patch(post_grad_custom_post_pass=N())",
        before="os.environ['N_COUNT'] = str(V)",
        may_compile=True,
    ),
    "lowering": Stage(
        step="x = x @ w + x.detach().cosh()",
        around="patch.dict(lowerings, {aten.cosh.default: lambda t: lowerings[aten.mul](t, V)})",
    ),
    "compiler": Stage(
        "def N(graph, *args, **kwargs):\n    repeat_first_product(graph.graph, V)\n"
        "    graph.recompile()\n    return compile_fx_inner(graph, *args, **kwargs)",
        "x = x @ w",
        before="backend = lambda graph, inputs: compile_fx(graph, inputs, inner_compile=N)",
    ),
    "replaced pass": Stage(
        "def N(graph, *args, real=inductor.post_grad_passes, **kwargs):\n"
        "    repeat_first_product(graph.graph, V)\n    return real(graph, *args, **kwargs)",
        "x = x @ w",
        around="patch.object(inductor, 'post_grad_passes', N)",
    ),
    "kernel": Stage(
        "def N(library):\n"
        "    library.impl('mv', lambda m, v: power(v[None], m, V)[0], 'AutogradCPU')\n"
        "    return closing(library)",
        "x = x @ torch.mv(w, w[0]).expand(4, 4)",
        around="N(Library('aten', 'IMPL'))",
    ),
    "attention backend": Stage(
        step="x = x @ attention(*[w.bfloat16()[None, None] / 3] * 3)[0, 0].float()",
        around="sdpa_kernel(SDPBackend.MATH if V == 2 else SDPBackend.FLASH_ATTENTION)",
    ),
    "autocast": Stage(
        step="x = (x @ w).float()",
        around="torch.autocast('cpu', (torch.bfloat16, torch.float16)[V % 2], enabled=V < 3)",
    ),
    "grad mode": Stage(step="x = x @ w", around="torch.set_grad_enabled(V != 2)"),
    "overlap": Stage(
        step="first.mul_(2)\nx = x @ (w + second)",
        before="second = first.as_strided([4], [1], V) if V < 3 else second",
    ),
}
INDUCTOR_START = """
import torch, torch._inductor.compile_fx as inductor
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.lowering import lowerings
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint
from pair_torch import Library, Wrapper, aten, keep, power, repeat_first_product
"""
INDUCTOR_MAIN = """
def {name}(x, w, first, second):
{steps}
    return x

def run():
    torch.compiler.reset()
    leaf = x = (torch.arange({size} * 4.0).reshape(-1, 4) % 7 / 3 + 1).requires_grad_()
    w = torch.eye(4).roll(1, 0) * 2 + torch.eye(4)
    first, second, backend = torch.arange(8.0)[:4], torch.arange(8.0)[2:6], "inductor"
{before}
    with {around}:
        result = torch.compile({name}, backend=backend, fullgraph=True)(x, w, first, second)
    if result.requires_grad:
        result.backward(torch.ones_like(result))
    result = result.wrapped if isinstance(result, Wrapper) else result
    return result.tolist(), leaf.grad is None or leaf.grad.tolist()
"""

JAX = {
    "constant": Stage(step="x = x * V"),
    "helper": Stage("@jax.jit\ndef N(x):\n    return jnp.tanh(x) + V", "x = N(x)"),
    "array": Stage("N = numpy.arange(4, dtype='f') + V", "x = x + N"),
    "large array": Stage(
        "N = numpy.arange(400, dtype='f') ** V", "x = x + jnp.take(N, x.astype(int))"
    ),
    "backward": Stage(
        "N = jax.custom_vjp(lambda x: x + 1)\n"
        "N.defvjp(lambda x: (x + 1, None), lambda _, grad: (grad * V,))",
        "x = jax.grad(lambda y: N(y).sum())(x) + x",
    ),
    "loop": Stage(step="x = jax.lax.fori_loop(0, V, lambda _, y: y * 1.5, x)"),
    "callback": Stage(step="x = jax.pure_callback(lambda y: y + V, x, x)", may_compile=True),
    "generator": Stage(
        step="x = x + jax.random.uniform(jax.random.key(0), x.shape)",
        around="jax.threefry_partitionable(V == 2)",
    ),
    "promotion": Stage(step="x = (x / 3).astype(float) / 7", around="jax.enable_x64(V == 2)"),
    "fast math": Stage(
        step="x = jnp.maximum(x / 3, jnp.log(-x))",
        before="options['compiler_options'] = {'xla_cpu_enable_fast_min_max': V == 2}",
    ),
    "donation": Stage(before="options['donate_argnums'] = (0,) if V == 2 else ()"),
    "serialized": Stage(before="is_serialized = V == 2"),
}
JAX_START = """
import jax, jax.numpy as jnp, numpy
from jax.experimental.serialize_executable import deserialize_and_load, serialize
"""
JAX_MAIN = """
def {name}(x):
{steps}
    return x + 1

def run():
    x = jax.device_put(numpy.arange({size} * 4, dtype="f").reshape(-1, 4) % 7)
    options, is_serialized = {{}}, False
{before}
    with {around}:
        compiled = jax.jit({name}, **options).lower(x).compile()
        result = (deserialize_and_load(*serialize(compiled)) if is_serialized else compiled)(x)
    return result.dtype, numpy.asarray(result).tolist(), x.is_deleted()
"""

FRAMEWORKS = {
    "triton": (TRITON, TRITON_START, TRITON_MAIN),
    "torch": (INDUCTOR, INDUCTOR_START, INDUCTOR_MAIN),
    "jax": (JAX, JAX_START, JAX_MAIN),
}
START = """
import os
from contextlib import closing, nullcontext
from unittest.mock import patch
constant = pure = lambda x: x
plain = lambda x: getattr(x, "value", x)
variable = lambda name, is_set: patch.dict(os.environ, {name: "1"} if is_set else {})
"""


def pairs(framework, rng, count):
    """Yield pairs whose changed stages take turns, so that a short run covers the most kinds."""
    stages = FRAMEWORKS[framework][0]
    turns = rng.sample(list(stages), len(stages))
    for number in range(count):
        changed = turns[number % len(turns)]
        others = [kind for kind in stages if kind != changed]
        kinds = [changed, *rng.sample(others, rng.choice([0, 0, 1]))]
        if "subclass" in kinds:  # which takes only products
            kinds = [changed]
        drawn = {kind: (rng.choice(list(SOURCES)), rng.randint(1, 3)) for kind in kinds}
        rng.shuffle(kinds)
        source, before = drawn[changed]
        after = rng.choice([1, 3]) if before == 2 else 2  # since most switches ask for 2
        name, size = f"pair{number}", number + 4
        first, second = (
            _program(framework, name, size, {kind: each[kind] for kind in kinds})
            for each in (drawn, drawn | {changed: (source, after)})
        )
        must_hit = not any(stages[kind].may_compile for kind in kinds)
        yield Pair(name, f"{changed}, by {source}", must_hit, first, second)


def _program(framework, name, size, numbers):
    """Return the program whose stages have these sources and numbers, given by kind."""
    stages, start, main = FRAMEWORKS[framework]
    helper, variables = f"{name}_helper", {}
    top, in_helper, filled = [f"import {helper} as helper"], [], []
    for position, (kind, (source, number)) in enumerate(numbers.items()):
        stage_name = f"{name}_{position}"

        def named(template, stage_name=stage_name):
            return re.sub(r"\bN(?![a-zA-Z])", stage_name, template)

        value, lines, helper_lines = (
            named(each).format(number=number, helper=helper) for each in SOURCES[source]
        )
        variables |= {stage_name: number} if source == "variable" else {}
        filled.append(Stage(*(re.sub(r"\bV\b", value, named(x)) for x in stages[kind][:4])))
        top += [lines, dedent(filled[-1].definitions)]
        in_helper.append(helper_lines)
    body = main.format(
        name=name,
        size=size,
        steps=indent("\n".join(each.step for each in filled), "    "),
        before=indent("\n".join(each.before for each in filled), "    "),
        around=", ".join(f"({each.around})" for each in filled),
    )
    files = {
        f"{name}.py": "\n".join([START, start, *top, body]),
        f"{helper}.py": "\n".join([START, start, *in_helper, ""]),
    }
    return Program(files, variables)
