"""The text and the options of a Triton request. These tests need no Triton."""

import os
import random

import pytest

from kcache.tools.triton import ir, options


def literal(path):
    """Write a path as MLIR prints it."""
    plain = [x for x in range(32, 127) if chr(x) != '"']
    return "".join(chr(x) * (1 + (x == 92)) if x in plain else f"\\{x:02X}" for x in path)


def test_any_path_leaves_the_ir_and_comes_back():
    rng = random.Random(29)
    for _ in range(300):
        pieces = [b"/", b"a", b" ", b'"', b"\\", b":1:2", b"\xc3\xbc", b"\xff", b"\n", b"41", b"("]
        paths = list({b"/" + b"".join(rng.choices(pieces, k=6)): 0 for _ in range(3)})
        template = '#loc = loc("{0}":3:0)\n#loc1 = loc("x"(#loc))\n#loc2 = loc("{1}":4:8)\n'
        text = template.format(literal(paths[0]), literal(paths[-1]))
        numbered, found = ir.without_paths(text)
        assert numbered == template.format(0, 1)
        assert found == (os.fsdecode(paths[0]), os.fsdecode(paths[-1]))
        assert ir.without_paths(ir.with_paths(numbered, found)) == (numbered, found)


@pytest.mark.parametrize("message", ["see \\22a.py\\22:1:2", "x: "])
def test_a_string_in_the_code_is_no_path(message):
    text = f'tt.print "{message}" {{hex = false}} : %0 : i32 loc(#loc)\n'
    assert ir.without_paths(text) == (text, ())


def test_options_keep_their_values_and_leave_out_the_target():
    fields = {"num_warps": 4, "maxnreg": None, "dims": (1, 2), "debug": True, "precision": "tf32"}
    variables = {"DISABLE_MMA_V3": "1"}
    encoded = options.encode(fields | {"arch": "sm90"}, variables | {"HOME": "/"})
    assert options.decode(encoded) == fields | variables
    assert all(map(options.is_harmless, encoded))
