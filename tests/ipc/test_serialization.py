"""Every value that crosses a socket comes back equal, and with the same types."""

import enum
import json
import random
import types
import typing

import msgspec
import pytest

from kcache.ipc.messages import CompileOptions
from kcache.model.request import IncludeContext, Job, Request


def sample(kind, rng, depth=0):
    """A random value of an annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return rng.choice([None, sample(arguments[0], rng, depth)])
    if origin is tuple:
        kinds = (
            arguments[:1] * rng.randrange(3 if depth < 4 else 1) if ... in arguments else arguments
        )
        return tuple(sample(each, rng, depth + 1) for each in kinds)
    if origin is typing.Literal or isinstance(kind, enum.EnumType):
        return rng.choice(arguments or list(kind))
    if kind is Request:
        return Request(
            sample(str, rng), ("-G",), "sm_90", "cubin", binaries=(("0", rng.randbytes(5)),)
        )
    if hasattr(kind, "_fields"):
        hints = typing.get_type_hints(kind).items()
        value = kind(**{name: sample(each, rng, depth + 1) for name, each in hints})
        if kind is IncludeContext:
            client, library = rng.choice([("cupy", ""), ("cupy", "lib.so"), ("torch", "lib.so")])
            return value._replace(
                tool=rng.choice(["nvrtc", "nvcc"]), client=client, library=library
            )
        return value
    if kind is str:
        return "".join(rng.choices('a"\\\n\xe9\udc80', k=rng.randrange(4)))
    return {"a": "b"} if origin else kind(rng.randrange(2))


@pytest.mark.parametrize("kind", [Job, CompileOptions])
def test_a_value_survives_json(kind):
    rng = random.Random(21)
    for _ in range(200):
        value = sample(kind, rng)
        assert repr(
            msgspec.convert(json.loads(json.dumps(msgspec.to_builtins(value))), kind)
        ) == repr(value)
