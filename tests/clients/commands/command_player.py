"""Run under `kcache run`: play random projects, and run each command with and without kcache.

    command_player.py NVCC SEED COMMANDS

It prints the first difference and exits 1, or else prints a tally as JSON.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

BARE = {k: v for k, v in os.environ.items() if not k.startswith(("KCACHE_", "LD_PRELOAD"))}
FOLDERS = ("src", "inc", "inc/deep", "other", "system")
HEADERS = ("a.h", "b.h", "c.h", "deep/d.h")
STEPS_OF_A_PROJECT = 12
OLD = 1_600_000_000
# The names of the compilers' temporary files.
RANDOM = re.compile(rb"tmpxft_[0-9a-f]{8}|/cc\w{6}\.[so]\b")

# Ways in which code can show a path or the time, or make the compiler speak.
FEATURES = (
    *[""] * 8,
    "const char* shown(void) { return __FILE__; }",
    "int computed(void) { return sizeof __FILE__; }",
    "#include <assert.h>\nint checked(int x) { assert(x); return x; }",
    "int built_in(void) { return __builtin_strlen(__builtin_FILE()); }",
    "const char* day(void) { return __DATE__; }",
    "#warning mind this",
    '#pragma message "hello"',
    '#include "@ROOT/other/far.h"',
    "#if V % 3 == 0\n#error no\n#endif",
)
KERNELS = (
    "",
    "namespace { __global__ void hidden(int* o) { *o = V; } }\nvoid run() { hidden<<<1, 1>>>(0); }",
    "__global__ void where(const char** o) { *o = __FILE__; }",
    "static __device__ int unused;",
)
FLAGS = {
    "gcc": ("-O2", "-g", "-Wall", "-DW=1", "-DW=2", "-MD", "-MMD", "-march=native", "-pipe"),
    "nvcc": ("-O2", "-lineinfo", "-DW=1", "-DW=2", "-MD", "-MMD", "-Xptxas=-v", "-use_fast_math"),
}
VARIABLES = (
    ("CPATH", "other"),
    ("CPATH", "@ROOT/inc/deep"),
    ("SOURCE_DATE_EPOCH", "0"),
    ("SOURCE_DATE_EPOCH", "86400"),
    ("LC_ALL", "C"),
    ("LC_ALL", "C.UTF-8"),
    ("LIBRARY_PATH", "@ROOT/lib2"),
    ("NVCC_APPEND_FLAGS", "-DW=3"),
    ("UNRELATED", "1"),
)


class Project:
    def __init__(self, rng, nvcc, top):
        self.rng, self.top, self.root = rng, top, top / "project"
        self.family = rng.choice(["gcc", "nvcc"])
        if self.family == "nvcc":
            self.program, self.source = nvcc, "src/k.cu"
            self.mode = rng.choice([*["-cubin"] * 4, "-ptx", "-ptx", "-fatbin", "-c", "-c", "-dc"])
        else:
            self.program, self.source = rng.choice([("gcc", "src/k.c"), ("c++", "src/k.cpp")])
            self.mode = rng.choice(["-c", "-c", "-shared"])
        self.is_absolute, self.is_merged = rng.random() < 0.6, rng.random() < 0.5
        self.has_options_file = rng.random() < 0.15
        self.flags = set(rng.sample(FLAGS[self.family], rng.randrange(3)))
        self.search = rng.sample(["inc", "other", "link", "missing", "src/../inc"], 3)
        self.variables, self.history, self.output = {}, [], "out/k.out"
        for folder in (*FOLDERS, "out", "lib1", "lib2", "lib3"):
            (self.root / folder).mkdir(parents=True)
        (self.root / "link").symlink_to("inc")
        for name in (*(f"system/{each}" for each in HEADERS), "other/far.h"):
            self.write(name, f"#define SYSTEM_{Path(name).stem} 1\n")
        for _ in range(5):
            self.edit_a_header()
        self.edit_the_source()
        self.build_a_library("lib3")

    def write(self, name, content):
        path = self.root / name
        self.history.append((name, path.read_text() if path.exists() else None))
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_text(content)
            os.utime(path, (OLD, OLD))  # so that times and sizes tell nothing

    def include(self, among):
        name, rng = self.rng.choice(among), self.rng
        return rng.choice(
            [
                f'#include "{name}"',
                f"#include <{name}>",
                f'#undef NAME\n#define NAME "{name}"\n#include NAME',
                f'#if __has_include("maybe/{name}")\n#define PROBED 7\n#endif',
            ]
        )

    def edit_a_header(self):
        rng, number = self.rng, self.rng.randrange(len(HEADERS))
        lines = ["#pragma once"] * (rng.random() < 0.3)
        lines += [self.include(HEADERS[number + 1 :])] if HEADERS[number + 1 :] else []
        if rng.random() < 0.2:
            lines.append(f"#if __INCLUDE_LEVEL__ < 6\n#include_next <{HEADERS[number]}>\n#endif")
        lines.append(f"#undef V\n#define V {rng.randrange(10, 99)}")
        folder = rng.choice([*FOLDERS[:-1], "src/maybe"])
        (self.root / folder).mkdir(exist_ok=True)
        self.write(f"{folder}/{HEADERS[number]}", "\n".join(lines) + "\n")

    def edit_the_source(self):
        rng, value = self.rng, "V + W + PROBED"
        lines = [self.include(HEADERS) for _ in range(3)]
        lines += [f"#ifndef {name}\n#define {name} 1\n#endif" for name in value.split(" + ")]
        lines.append(rng.choice(FEATURES).replace("@ROOT", str(self.root)))
        if self.family == "nvcc":
            lines += [f"__global__ void k(int* o) {{ *o = {value}; }}", rng.choice(KERNELS)]
        else:
            lines.append(
                f'int outer(void) __asm__("outer");\nint f(void) {{ return outer() + {value}; }}'
            )
        self.write(self.source, "\n".join(lines) + "\n")

    def build_a_library(self, folder=None):
        if self.mode == "-shared":
            folder = self.root / (folder or self.rng.choice(["lib1", "lib2", "lib3"]))
            code = f"int outer(void) {{ return {self.rng.randrange(3)}; }}".encode()
            compile_it = ["gcc", "-x", "c", "-", "-c", "-o", "outer.o"]
            subprocess.run(compile_it, input=code, cwd=folder, env=BARE, check=True)
            subprocess.run(
                ["ar", "rcsD", "libouter.a", "outer.o"], cwd=folder, env=BARE, check=True
            )

    def remove_a_header(self):
        found = sorted(x for x in self.root.glob("[is][nr]c/**/*.h") if x.is_file())
        if found:
            self.write(self.rng.choice(found).relative_to(self.root), None)

    def undo(self):
        name, content = self.history.pop()
        if content is not None or (str(name).endswith(".h") and "system" not in str(name)):
            self.write(name, content)

    def switch_the_link(self):
        (self.root / "link").unlink()
        (self.root / "link").symlink_to(self.rng.choice(["inc", "other", "inc/deep", "system"]))

    def move(self):
        new = self.top / ("m" * self.rng.randrange(1, 30) + str(self.rng.randrange(10**6)))
        if self.rng.random() < 0.5:
            self.root = self.root.rename(new)
        else:
            self.root = shutil.copytree(self.root, new, symlinks=True)

    def change_a_flag(self):
        self.flags ^= {self.rng.choice(FLAGS[self.family])}

    def change_a_variable(self):
        name, value = self.rng.choice(VARIABLES)
        if self.variables.pop(name, None) != value:
            self.variables[name] = value

    def rename_the_output(self):
        self.output = f"out/{self.rng.randrange(1000)}.out"

    def change_the_streams(self):
        self.is_merged = not self.is_merged

    def step(self):
        """Change one thing or nothing, and return the change's name."""
        changes = [self.edit_a_header, self.move] * 3 + [None] * 2
        changes += [self.edit_the_source, self.remove_a_header, self.undo, self.switch_the_link]
        changes += [self.change_a_flag, self.change_a_variable, self.change_a_variable]
        changes += [self.rename_the_output, self.change_the_streams]
        changes += [self.build_a_library] * 4 * (self.mode == "-shared")
        if change := self.rng.choice(changes):
            change()
        return change.__name__ if change else "nothing"

    def command(self):
        def path(name):
            return f"{self.root}/{name}" if self.is_absolute else name

        options = [*sorted(self.flags), *(f"-I{path(each)}" for each in self.search)]
        options += ["-isystem", path("system")]
        if self.has_options_file:
            self.write("options.txt", " ".join(options))
            self.history.pop()
            options = ["-optf", "options.txt"] if self.family == "nvcc" else ["@options.txt"]
        words = [self.program, self.mode, *options, path(self.source), "-o", path(self.output)]
        if self.mode == "-shared":
            words += ["-fPIC", f"-L{path('lib1')}", "-L", path("lib3"), "-louter"]
        return [*words, "-arch=sm_90"] if self.family == "nvcc" else words

    def run(self, words, environment):
        """Return all that the command's caller can see."""
        shutil.rmtree(self.root / "out")
        (self.root / "out").mkdir()
        given = {k: v.replace("@ROOT", str(self.root)) for k, v in self.variables.items()}
        errors = subprocess.STDOUT if self.is_merged else subprocess.PIPE
        done = subprocess.run(
            words, cwd=self.root, env=environment | given, stdout=subprocess.PIPE, stderr=errors
        )
        seen = {"stdout": done.stdout, "stderr": done.stderr or b""}
        seen |= {f"{x.name} {x.stat().st_mode:o}": x.read_bytes() for x in self.root.glob("out/*")}
        # ptxas's report has the time that it took.
        seen = {
            k: re.sub(rb"Compile time = [\d.]+", b"", RANDOM.sub(b"", v)) for k, v in seen.items()
        }
        return seen | {"status": done.returncode}


def main(nvcc, seed, total):
    tally = Counter()
    for number in range(0, total, STEPS_OF_A_PROJECT):
        project = Project(random.Random(f"{seed}/{number}"), nvcc, Path(f"p{number}").absolute())
        changes = []
        for step in range(min(STEPS_OF_A_PROJECT, total - number)):
            changes.append(project.step() if step else "start")
            words = project.command()
            bare, ours = project.run(words, BARE), project.run(words, dict(os.environ))
            if differing := [k for k in bare.keys() | ours.keys() if bare.get(k) != ours.get(k)]:
                shown = [(k, str(bare.get(k))[:900], str(ours.get(k))[:900]) for k in differing]
                sys.exit(f"{seed}/{number} after {changes} in {project.root}: {words}\n{shown}")
            tally.update({"commands": 1, project.family: 1, "failed": bare["status"] != 0})
        shutil.rmtree(project.top)
    print(json.dumps(tally))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
