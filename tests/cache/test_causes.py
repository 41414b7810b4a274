"""Which cause a miss is given, and how the difference from the nearest entry is shown."""

import random
import re

import pytest
from cupy_programs import elementwise
from support import KERNEL

import kcache
from kcache.util import diffs

SMALL = elementwise()


def checked(before, after, arch="sm_90"):
    with kcache.Cache() as cache:
        assert all(outcome.stored for outcome in cache.warm(*before, arch="sm_90"))
    with kcache.Cache() as cache:
        (outcome,) = cache.warm(after, arch=arch, check=True)
    return outcome.status, outcome.reason, outcome.cause


@pytest.mark.long
@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ({"small": 0}, "an array over 2 GiB"),
        ({"kind": "double"}, "another type"),
        ({"rank": 3}, "another rank"),
        ({"contiguous": 0}, "another layout"),
        ({"small": 0, "contiguous": 0}, "an array over 2 GiB and another layout"),
        ({"operation": "in0 + 1"}, None),
    ],
)
def test_a_variant_of_a_generated_kernel_is_new_and_has_a_cause(project, variant, cause):
    others = [
        elementwise(kind="int", rank=4, contiguous=0),
        elementwise(name="cupy_other", small=0),
    ]
    before = [kcache.Kernel(source) for source in (SMALL, *others)]
    assert checked(before, kcache.Kernel(elementwise(**variant))) == ("missing", "new", cause)


def test_another_kernel_of_the_same_shape_is_no_variant(project):
    after = kcache.Kernel(elementwise(name="cupy_copysign", kind="double"))
    assert checked([kcache.Kernel(SMALL)], after) == ("missing", "new", None)


def test_a_variant_that_is_built_for_another_gpu_outranks_its_siblings_here(project):
    large = kcache.Kernel(elementwise(small=0))
    project.build(SMALL, arch="sm_80")
    assert checked([large], large, "sm_80")[1:] == (
        "target sm_80 is not built, only sm_90",
        "another GPU",
    )


TEMPLATE = "template <class T, int N> __global__ void k(T* x) { *x = N; }"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (
            "#define V 1" + KERNEL,
            "#define V 2" + KERNEL,
            ("missing", "another value of the macro V"),
        ),
        (
            "#define V 1" + KERNEL,
            "#define V 1" + KERNEL.replace("int", "double"),
            ("missing", "another type"),
        ),
        (
            "#define V 1" + KERNEL,
            "#define V 1" + KERNEL.replace("= V", "+= V"),
            ("stale", "a changed source"),
        ),
        ({"defines": {"W": 1}}, {"defines": {"W": 2}}, ("missing", "another value of the macro W")),
        ({}, {"options": ["--fmad=false"]}, ("missing", "other options")),
        (
            {"name_expressions": ["k<float, 1>"]},
            {"name_expressions": ["k<double, 1>"]},
            ("missing", "another type"),
        ),
        (
            {"name_expressions": ["k<float, 1>"]},
            {"name_expressions": ["k<float, 2>"]},
            ("missing", "another instance of a template"),
        ),
    ],
)
def test_causes_for_a_source_that_a_program_fills_in(project, before, after, expected):
    before, after = (
        kcache.Kernel(each) if isinstance(each, str) else kcache.Kernel(TEMPLATE, **each)
        for each in (before, after)
    )
    assert checked([before], after)[::2] == expected


def test_an_edit_to_a_file_is_never_a_variant(project):
    project.write({"k.cu": "#define V 1" + KERNEL})
    project.build()
    project.write({"k.cu": "#define V 2" + KERNEL})
    outcome = project.build()
    assert (outcome.reason, outcome.cause) == ("source k.cu changed", "a changed source")


def test_a_diff_turns_the_old_text_into_the_new():
    rng = random.Random(3)
    for _ in range(500):
        old = [rng.choice(["a", "b", "c", "-d", "@@ -1", ""]) for _ in range(rng.randint(1, 40))]
        new = list(old)
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(new))
            new[at : at + rng.randint(0, 2)] = rng.choices(["x", "a", "+y"], k=rng.randint(1, 2))
        patched, at = [], 0
        for line in diffs.unified("f", *("\n".join(t) + "\n" for t in (old, new))).split("\n")[2:]:
            if line[0] == "@":
                start = int(re.match(r"@@ -(\d+)", line)[1]) - 1
                patched, at = patched + old[at:start], start
                continue
            if line[0] != "+":
                assert old[at] == line[1:]
                at += 1
            patched += [line[1:]] * (line[0] != "-")
        assert patched + old[at:] == new


def test_a_long_line_is_cut_down_to_the_part_that_differs():
    old, new = (f"{'a' * 5000} {word} {'z' * 5000}" for word in ("before", "after"))
    assert diffs.changed_lines(diffs.unified("f", old, new), 4) == [
        f"-...{'a' * 23} before {'z' * 23}...",
        f"+...{'a' * 23} after {'z' * 23}...",
    ]
