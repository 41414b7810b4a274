"""When a kernel must be compiled again, and when it must not.

src/k.cu is `head` and then KERNEL. Each step changes the project, and gives the value that the
kernel must then store, and whether that must come from the store.
"""

import os
import shutil
from typing import NamedTuple

from support import KERNEL, A, B

IS_A, IS_B = f"#define V {A}\n", f"#define V {B}\n"
ONCE = "#pragma once\n#ifdef SEEN\n#define TWICE\n#endif\n#define SEEN\n"
EITHER = f"\n{IS_B}#else\n{IS_A}#endif\n"


class Link(NamedTuple):
    target: str


class Case(NamedTuple):
    head: str
    options: str
    steps: list


def built(value, files):
    return files, value, False


def cached(value, files):
    return files, value, True


def edited(head, options, header, others=None):
    first = {header: IS_A, **(others or {})}
    return Case(head, options, [built(A, first), cached(A, {}), built(B, {header: IS_B})])


def shadowed(head, options, old, new, others=None):
    first = {old: IS_A, **(others or {})}
    return Case(head, options, [built(A, first), built(B, {new: IS_B}), cached(A, {new: None})])


def probed(condition, appearing, options="-Iinc", others=None):
    first = {"inc/other.h": "", **(others or {})}
    steps = [built(A, first), built(B, {appearing: "// here"}), cached(A, {appearing: None})]
    return Case(condition + EITHER, options, steps)


CASES = {
    "nested": edited('#include "o.h"', "-Iinc", "inc/d/i.h", {"inc/o.h": '#include "d/i.h"'}),
    "deeply nested": edited(
        '#include "0/h.h"', "-Iinc", "inc/14/h.h",
        {f"inc/{n}/h.h": f'#include <{n + 1}/h.h>\n#include "e.h"' for n in range(14)}
        | {f"inc/{n}/e.h": f"// {n}" for n in range(14)},
    ),
    "sibling": edited('#include "v.h"', "", "src/v.h"),
    "parent folder": edited('#include "../common/v.h"', "", "common/v.h"),
    "named by a macro": edited('#define NAME "v.h"\n#include NAME', "-Iinc", "inc/v.h"),
    "named by an option": edited("#include NAME", "-Iinc -DNAME=<v.h>", "inc/v.h"),
    "stringified": edited("#define S(x) #x\n#include S(d/v.h)", "-Iinc", "inc/d/v.h"),
    "spliced digraph": edited('%:/**/inc\\\nlude "v.h"', "-Iinc", "inc/v.h"),
    "behind an arch guard": edited(
        '#if __CUDA_ARCH__ >= 750\n#include "v.h"\n#endif', "-Iinc", "inc/v.h"
    ),
    "pre-included": edited("", "-Iinc --pre-include=v.h", "inc/v.h"),
    "absolute": edited('#include "@ROOT/far/v.h"', "", "far/v.h"),
    "no extension": edited("#include <config>", "-Iinc", "inc/config.stdh"),
    "include_next": edited("#include <v.h>", "-Ia -Ib", "b/v.h", {"a/v.h": "#include_next <v.h>"}),
    "shadowed by an earlier folder": shadowed("#include <v.h>", "-Ia -Ib", "b/v.h", "a/v.h"),
    "shadowed beside the source": shadowed('#include "v.h"', "-Ib", "b/v.h", "src/v.h"),
    "shadowed beside a header": shadowed(
        "#include <d/o.h>", "-Ib", "b/v.h", "b/d/v.h", {"b/d/o.h": '#include "v.h"'}
    ),
    "shadowed for include_next": shadowed(
        "#include <v.h>", "-Ia -Ib -Ic", "c/v.h", "b/v.h", {"a/v.h": "#include_next <v.h>"}
    ),
    "shadowed in the working directory": shadowed("", "-Ib --pre-include=v.h", "b/v.h", "v.h"),
    "shadowed where a folder was": Case(
        "#include <v.h>", "-Ia -Ib",
        [built(A, {"b/v.h": IS_A, "a/v.h/x": ""}), built(B, {"a/v.h": IS_B})],
    ),
    "toolkit header shadowed": Case(
        f"#include <cupy/math_constants.h>\n#ifndef V\n{IS_A}#endif", "-Iinc",
        [built(A, {"inc/x.h": ""}), built(B, {"inc/cupy/math_constants.h": IS_B})],
    ),
    "asked again unseen": Case(
        "#include <w.h>\n#undef V\n#include <o.h>", "-Ia -Ib",
        [
            built(A, {"a/w.h": IS_A, "a/o.h": '#include "w.h"'}),
            built(B, {"a/o.h": None, "b/o.h": '#include "w.h"', "b/w.h": IS_B}),
        ],
    ),
    "known by its path": Case(
        f'#include <src/o.h>\n#include "o.h"\n#ifdef TWICE{EITHER}', "-Ia -I.",
        [built(A, {"src/o.h": ONCE}), built(B, {"a/src/o.h": ONCE})],
    ),
    "known by its path below a header": Case(
        f"#include <e/d/o.h>\n#include <e/p.h>\n#ifdef TWICE{EITHER}", "-Ia -Ib",
        [
            built(A, {"b/e/d/o.h": ONCE, "b/e/p.h": '#include "d/o.h"'}),
            built(B, {"a/e/d/o.h": ONCE}),
        ],
    ),
    "include_next from a repeated folder": Case(
        "#include <o.h>", "-Ia -Ia -Ib",
        [
            built(A, {"a/o.h": "#include_next <v.h>", "a/v.h": IS_A, "b/v.h": IS_B}),
            built(B, {"a/v.h": None}),
        ],
    ),
    "line ends that NVRTC can tell": Case(
        '#include "v.h"', "",
        [
            built(A, {"src/v.h": f"{IS_A}// \r#undef V\r{IS_B}"}),
            built(B, {"src/v.h": f"{IS_A}// \n#undef V\n{IS_B}"}),
        ],
    ),
    "neighbours parted": Case(
        "#include <d/p.h>\n#undef V\n#include <d/q.h>", "-Ia -Ib",
        [
            built(A, {"b/d/p.h": '#include "w.h"', "b/d/q.h": '#include "w.h" ', "b/d/w.h": IS_A}),
            built(B, {"a/d/q.h": '#include "w.h" ', "a/d/w.h": IS_B}),
        ],
    ),
    "link replaced by a copy": Case(
        f'#include "once.h"\n#include "twin.h"\n#ifdef TWICE{EITHER}', "",
        [
            built(A, {"src/once.h": ONCE, "src/twin.h": Link("once.h")}),
            built(B, {"src/twin.h": ONCE}),
        ],
    ),
    "has_include": probed('#if __has_include("t.h")', "inc/t.h"),
    "has_include beside": probed('#if __has_include("t.h")', "src/t.h"),
    "has_include angled": probed("#if __has_include ( <d/t.h> )", "inc/d/t.h"),
    "has_include wrapped": probed("#define H(x) __has_include(x)\n#if H(<t.h>)", "inc/t.h"),
    "has_include pasted": probed('#define C(a, b) a##b\n#if C(__has_, include)("t.h")', "inc/t.h"),
    "has_include absolute": probed('#if __has_include("@ROOT/far/t.h")', "far/t.h"),
    "has_include in a header": probed(
        "#include <d/o.h>\n#ifdef YES", "inc/d/t.h",
        others={"inc/d/o.h": '#if __has_include("t.h")\n#define YES\n#endif'},
    ),
    "only probed, then edited": Case(
        '#if __has_include("t.h")' + EITHER, "",
        [built(B, {"src/t.h": "not\0text"}), cached(B, {"src/t.h": "// 2"})],
    ),
    "dead branch": Case(
        f'#if 0\n#include "t.h"\n#if __has_include("u.h")\n#endif\n#endif\n{IS_A}', "",
        [built(A, {"src/t.h": ""}), cached(A, {"src/t.h": "x", "src/u.h": ""})],
    ),
    "link switched": Case(
        '#include "v.h"', "-Inow",
        [built(A, {"1/v.h": IS_A, "2/v.h": IS_B, "now": Link("1")}), built(B, {"now": Link("2")})],
    ),
    "reverted": Case(
        '#include "v.h"', "-Iinc",
        [built(A, {"inc/v.h": IS_A}), built(B, {"inc/v.h": IS_B}), cached(A, {"inc/v.h": IS_A})],
    ),
    "unused or resaved": Case(
        '#include "v.h"', "-Iinc -Ilater",
        [
            built(A, {"inc/v.h": IS_A}),
            cached(A, {"inc/new.h": "", "later/v.h": IS_B, "inc/v.h": IS_A.replace("\n", "\r\n")}),
        ],
    ),
}  # fmt: skip


def steps_of(case, root):
    """Apply each step, then yield its value and whether it must be cached."""
    source = case.head.replace("@ROOT", str(root)) + KERNEL
    for files, value, is_cached in case.steps:
        for name, content in {"src/k.cu": source, **files}.items():
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.is_symlink() or content is None:
                path.unlink()
            if isinstance(content, Link):
                path.symlink_to(content.target)
            elif content is not None:
                path.write_bytes(content.encode())
                os.utime(path, (1_600_000_000, 1_600_000_000))  # so times and sizes tell nothing
        yield value, is_cached
