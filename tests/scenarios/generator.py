"""Random scenarios for player.py: lists of steps, each a method's name and its arguments.

The choices come from short lists, so that scenarios which share a store meet each other's entries.
"""

import itertools

CUBIN, PTX, LTO_IR, ANY = 1, 2, 3, 10
GETTERS = {CUBIN: "nvrtcGetCUBIN", PTX: "nvrtcGetPTX", LTO_IR: "nvrtcGetLTOIR"}
NVRTC_GETTERS = [*GETTERS.values(), "nvrtcGetProgramLog", "nvrtcGetOptiXIR"]
LINK_GETTERS = [
    f"nvJitLinkGet{kind}" for kind in ("InfoLog", "ErrorLog", "LinkedCubin", "LinkedPtx")
]
HASH = (
    "constexpr __device__ unsigned hash(const char* s) { return *s ? *s + 31 * hash(s + 1) : 0; }"
)
HEADERS = [
    *(f"#pragma once\n#define V {value}\n" for value in (1, 2, 3, 4)),
    "#define V 5\n#warning of a header\n",
    "#define V sizeof(__FILE__)\n",
    f"{HASH}\nconstexpr unsigned V = hash(__FILE__);\n",
    "constexpr unsigned V = sizeof(__BASE_FILE__);\n",
    "__device__ inline int f6(int x) { assert(x); return 6; }\n#define V f6(threadIdx.x)\n",
    '#include "deeper/w.h"\n',
    "#define V wrong(\n",
]
HEADER_PATHS = ["v.h", "inc/v.h", "more/v.h", "src/v.h", "inc/deeper/w.h"]
PACKAGE = "$ROOT/site-packages/package/include"
FOLDERS = ["inc", "./inc", "inc/", "$ROOT/inc", "more", "../inc", "$ROOT/more", ".", "absent"]
NAMES = [None, "", "k.cu", "k.cu", "other.cu", "./k.cu", "src/k.cu", "$ROOT/src/k.cu"]
SOURCE_STARTS = [
    *(["#include <v.h>\n", '#include "v.h"\n'] * 3),
    *(["#define V 7\n"] * 3),
    '#line 1 "k.cu"\n#define V 7\n',
    '#line 9 "elsewhere/named.cu"\n#include <v.h>\n',
    "#if __has_include(<v.h>)\n#define V 8\n#else\n#define V 9\n#endif\n",
    '#if __has_include("k.cu")\n#define V 8\n#else\n#define V 9\n#endif\n',
]
DECLARATIONS = [
    *([""] * 8),
    "const int unused = 4;\n",
    "static __device__ int unused() { return 4; }\n",
    "__device__ char file[] = __FILE__;\n",
    "namespace { __device__ int hidden; }\n__global__ void h(int* x) { *x = hidden++; }\n",
    "__global__ void a(int* x) { assert(x); }\n",
    "__global__ void u() { int unused; /* caf\udce9 */ }\r\n",
    '__global__ void p() { asm("wrong;"); }\n',
    "wrong;\n",
]
OPTIONS = [
    *([[]] * 10),
    ["--diag-error=177"],
    ["-w"],
    ["-lineinfo"],
    ["-G"],
    ["--use_fast_math", "-DUNUSED"],
    ["-DUNUSED", "-use_fast_math"],
    ["--std=c++14", "--std=c++17"],
    ["-std=c++17", "-std=c++17"],
    ["--maxrregcount=8"],
    ["-Xptxas", "-v"],
    ["--pre-include=v.h"],
    ["--no-cache"],
    ["--no-such-option"],
]
TARGETS = [[], ["-arch=sm_80"], ["-arch=sm_80"], ["-arch=compute_80"], ["-arch=sm_80", "-dlto"]]
VARIABLES = [
    *([("NV_NVVM_VERSION", "nvvm-latest")] * 3),
    ("LIBNVVM_NVVM_VERSION", "nvvm-latest"),
    ("NVVM_IR_VER_CHK", "0"),
    ("NVJITLINK_TRACE_MESSAGES", "0"),
    ("NVRTC_APPEND_FLAGS", "-DV=10"),
    ("EDG_BASE", "$ROOT/absent"),
    ("NVRTC_DISABLE_PCH", "1"),
]
MODULES = [
    '__device__ int f(); extern "C" __global__ void k(int* x) { *x = f(); }',
    "__device__ int f() { return 1; }",
    "__device__ int f() { return 2; }",
    "__device__ int g() { return 3; }",
    'extern "C" __global__ void j(int* x) { *x = 4; }',
]
PTX_START = ".version 8.0\n.target sm_80\n.address_size 64\n"
PTX_TEXTS = [
    *(f"{PTX_START}.visible .entry e{number}() {{ ret; }}\n" for number in range(4)),
    f"{PTX_START}.visible .entry e() {{ wrong; }}\n",
]


def scenario(rng):
    return Generator(rng).scenario()


class Generator:
    def __init__(self, rng):
        self.rng, self.numbers = rng, itertools.count()

    def chance(self, probability):
        return self.rng.random() < probability

    def scenario(self):
        paths = ["inc/v.h", *self.rng.sample(HEADER_PATHS, 2), f"{PACKAGE}/v.h"]
        steps = [["write", path, self.header()] for path in paths]
        steps += [["write", "src/k.cu", "// not the source"], *self.process()]
        while self.chance(0.25):
            steps += [self.child()] if self.chance(0.6) else self.children_around_an_upgrade()
        return steps + (self.children_around_a_variable() if self.chance(0.1) else [])

    def header(self):
        return self.rng.choice(HEADERS[:4] if self.chance(0.5) else HEADERS)

    def child(self, folders=FOLDERS):
        steps = self.process(folders)
        if self.chance(0.5):
            return ["fork", steps]
        return ["spawn", steps, dict(self.rng.sample(VARIABLES, self.chance(0.5)))]

    def children_around_an_upgrade(self):
        """Only new processes use the package, since each reads its headers once."""
        child = self.child([PACKAGE])
        return [child, ["write", f"{PACKAGE}/v.h", self.header()], child]

    def children_around_a_variable(self):
        """Most variables are read once, so only a new process shows what they do."""
        child, (name, value) = ["spawn", self.process(), {}], self.rng.choice(VARIABLES)
        return [child, ["set_variable", name, value], child]

    def process(self, folders=FOLDERS):
        """The steps of one or two programs or links in turns, with changes in between."""
        lives = [
            self.link() if self.chance(0.3) else self.program(folders)
            for _ in range(self.rng.choice([1, 1, 2]))
        ]
        steps = []
        while lives := [life for life in lives if life]:
            steps += [self.change()] if self.chance(0.08) else []
            steps.append(self.rng.choice(lives).pop(0))
        return steps

    def change(self):
        path, (name, value) = f"$ROOT/{self.rng.choice(HEADER_PATHS)}", self.rng.choice(VARIABLES)
        return self.rng.choice(
            [
                ["write", path, self.header()],
                ["delete", path],
                ["chdir", self.rng.choice(["$ROOT", "$ROOT/src", "$ROOT/inc"])],
                ["set_variable", name, self.rng.choice([value, value, None])],
            ]
        )

    def program(self, folders):
        number, choice = next(self.numbers), self.rng.choice
        source = choice(SOURCE_STARTS) + choice(DECLARATIONS)
        source += "template <int N> __global__ void t(int* x) { *x = N + V; }\n"
        source += 'extern "C" __global__ void k(int* x) { *x = V; }'
        headers = {"v.h": self.header()} if self.chance(0.1) else {}
        searched = self.rng.sample(folders, min(len(folders), choice([0, 1, 1, 1, 2])))
        options = [*(f"-I{folder}" for folder in searched), *choice(OPTIONS), *choice(TARGETS)]
        expressions = [choice(["t<1>", "t<2>", "&t<1>"]) for _ in range(choice([0, 0, 1, 2]))]
        calls = [["add_expression", number, each] for each in expressions]
        calls.append(["compile", number, options])
        calls += [["get", number, getter] for getter in self.rng.sample(NVRTC_GETTERS, 5)]
        calls.append(["lowered_name", number, "t<1>"])
        calls += [["call", number, "nvrtcGetPCHCreateStatus"]] * self.chance(0.3)
        created = ["create", number, source, choice(NAMES), headers]
        return [created, *self.disordered(calls), ["destroy", number, "nvrtcDestroyProgram"]]

    def link(self):
        number, choice = next(self.numbers), self.rng.choice
        options = choice([[], [], [], ["-lto"], ["-lto"], ["-lto", "-ptx"], ["-verbose"], ["-g"]])
        steps, calls = [], []
        for _ in range(choice([1, 2, 2, 3, 4])):
            kind = choice([PTX, PTX, CUBIN] + [LTO_IR] * 6 * ("-lto" in options))
            if kind == PTX and self.chance(0.6):
                origin = choice(PTX_TEXTS)
            else:
                origin = [next(self.numbers), GETTERS[kind]]
                flags = ["-arch=sm_80", "-dlto" if kind == LTO_IR else "-dc"]
                steps += [["create", origin[0], choice(MODULES), "m.cu", {}]]
                steps += [["compile", origin[0], flags], ["get", *origin]]
            calls += self.input(number, ANY if self.chance(0.05) else kind, origin)
        calls.append(["call", number, "nvJitLinkComplete"])
        calls += [["get", number, getter] for getter in self.rng.sample(LINK_GETTERS, 4)]
        steps.append(["create_link", number, ["-arch=sm_80", *options]])
        return [*steps, *self.disordered(calls), ["destroy", number, "nvJitLinkDestroy"]]

    def input(self, number, kind, origin):
        if self.chance(0.6):
            return [["add_data", number, kind, origin, self.rng.choice([None, "a", "b/c"])]]
        path = self.rng.choice(["a.in", "b.in", "objects/a.in", "$ROOT/objects/c.in"])
        afterwards = [[], [], [["delete", path]], [["write", path, self.rng.choice(PTX_TEXTS)]]]
        added = [["write", path, origin], ["add_file", number, kind, path]]
        return added + self.rng.choice(afterwards)

    def disordered(self, calls):
        """Now and then a call is also made too early, or too late."""
        while self.chance(0.15):
            calls.insert(self.rng.randrange(len(calls) + 1), self.rng.choice(calls))
        return calls
