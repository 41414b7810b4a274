"""Random projects, and random things that happen to them.

Each header notes its number in the next free one of the macros S0, S1 and so on, and the kernel
stores them all. So the binary tells which texts were read, how often and in which order. There
are few texts and few names, so that different trees often look alike.
"""

import os
import shutil
from pathlib import Path

FOLDERS = [".", "src", "a", "b", "c", "a/d", "b/d"]
SEARCHABLE = ["a", "b", "c", "a", "b", "./a", "b/", "a/d", "src", ".", "link", "src/../b", "none"]
NAMES = ["p.h", "q.h", "r"]
SLOTS = 10
TARGETS = [["compute_90"]] * 5 + [["compute_80"], ["compute_90a"], ["sm_90"], ["sm_90a"]]
SEVERAL_TARGETS = [
    ["sm_90a", "sm_90"],
    ["compute_90a", "sm_90"],
    ["compute_90a", "compute_90"],
    ["sm_80", "sm_90"],
    ["sm_90a", "sm_80"],
]
OPTIONS = [
    ["-DN"], ["-DN=2"], ["-D", "N=3"], ["--define-macro=N=4"], [" -D N=5 "], ["-UN"], ["-DM=N+1"],
    ["-ftz=true"], ["--ftz=false"], ["--use_fast_math"], ["-fmad=false"], ["--prec-div=false"],
    ["-std=c++14"], ["--std=c++17"], ["-dc"], ["-dc"], ["-rdc=true"], ["-rdc=false"], ["-dw"],
    ["-w"], ["-diag-suppress=177"], ["--diag-warn=177"], ["-maxrregcount", "32"], ["-restrict"],
    ["--brief-diagnostics=true"], ["-Xptxas=-O1"], ["--no-source-include"], ["-minimal"],
    ["-include", "p.h"], ["--pre-include=q.h"], ["--pre-include=d/p.h"], ["--G"], ["-ftz=1"],
]  # fmt: skip
ENDINGS = [
    '__device__ char raw[] = R"(a\rb\r\nc\r\r\nd)";',
    "__device__ int cut = 1 // a comment\r + 1\n;",
    "\r\r\r\n__device__ int line = __LINE__;\r",
    "__device__ void warns() { int unused; }",
    "namespace { __device__ int hidden; }\n__global__ void shows(int* x) { *x = hidden++; }",
]
KERNEL = """
#ifdef __CUDA_ARCH_SPECIFIC__
__device__ int specific = 1;
#endif
#define TEXT(...) #__VA_ARGS__
#define SPELLED(...) TEXT(__VA_ARGS__)
__device__ char seen[] = SPELLED(N M __CUDA_ARCH__ __cplusplus %s);
extern "C" __global__ void k(float* x) { x[0] = x[1] / x[2] * x[3] + x[4]; }
""" % " ".join(f"S{slot}" for slot in range(SLOTS))  # noqa: UP031


class Project:
    """`sources` maps paths to texts. The other attributes are a compile's arguments."""

    def __init__(self, rng, root, possible_options=OPTIONS):
        self.rng, self.root, self.possible_options = rng, root, possible_options
        self.uses_next = rng.random() < 0.5
        self.texts = [self._header(number) for number in range(rng.randint(2, 5))]
        for folder in FOLDERS:
            (root / folder).mkdir(parents=True, exist_ok=True)
            for name in NAMES:
                if rng.random() < 0.7:
                    self._put(root / folder / name, rng.choice(self.texts))
        (root / "link").symlink_to("a")
        for _ in range(rng.randrange(4)):
            self._link()
        # With the same leading includes, the sources can share a precompiled header.
        leading_includes = "".join(f"#include {self._name()}\n" for _ in range(rng.randrange(3)))
        self.sources = {}
        body = leading_includes + self._body()
        for name in ("k.cu", "j.cu", "kernel.cu"):
            body = body if rng.random() < 0.3 else leading_includes + self._body()
            self.sources[f"src/{name}"] = self._put(root / "src" / name, body)
        self.cwd = "."
        self.in_memory = {}
        if rng.random() < 0.3:
            self.in_memory = {rng.choice(["p.h", "q.h", "d/p.h"]): rng.choice(self.texts)}
        self.folders = rng.choices(SEARCHABLE, k=rng.randint(1, 4))
        self._choose_options()

    def _name(self):
        spelling = self.rng.choice(["", "", "", "", "d/", "d/", "a/", "../b/"]) + self.rng.choice(
            NAMES
        )
        return self.rng.choice([f'"{spelling}"', f"<{spelling}>"])

    def _question(self, is_header):
        rng, name = self.rng, self._name()
        goes_on = self.uses_next and rng.random() < (0.6 if is_header else 0.05)
        directive = "#include_next" if goes_on else "#include"
        action = rng.choice(
            [f"{directive} {name}"] * 5
            + [f"#undef NAME\n#define NAME {name}\n{directive} NAME", self._note(9)]
        )
        return f"#if !defined(S{SLOTS - 1}) && __has_include({name})\n{action}\n#endif\n"

    def _note(self, number):
        tests = (f"#elif !defined(S{slot})\n#define S{slot} {number}\n" for slot in range(SLOTS))
        return f"#if 0\n{''.join(tests)}#endif\n"

    def _header(self, number):
        rng = self.rng
        text = self._note(number) + "".join(self._question(True) for _ in range(rng.randrange(3)))
        return rng.choice(
            [
                text,
                text.replace("\n", "\r\n"),
                f"#ifndef G{number}\n#define G{number}\n{text}#endif",
            ]
            + [f"#pragma once\n{text}"] * 3
        )

    def _body(self):
        questions = "".join(self._question(False) for _ in range(self.rng.randint(1, 3)))
        return questions + KERNEL + "\n".join(self.rng.sample(ENDINGS, self.rng.randrange(3)))

    def _put(self, path, text):
        path.unlink(missing_ok=True)
        path.write_bytes(text.encode())
        return text

    def _some_header(self):
        return self.root / self.rng.choice(FOLDERS) / self.rng.choice(NAMES)

    def _choose_options(self):
        chosen = self.rng.choices(self.possible_options, k=self.rng.randrange(4))
        self.options = [word for option in chosen for word in option]
        self.targets = self.rng.choice(TARGETS + SEVERAL_TARGETS)

    def change(self):
        """Make one random change, and return its name."""
        changes = [self._edit] * 3 + [self._delete, self._link, self._unlink, self._move_header]
        changes += [self._move_sources, self._search_elsewhere] * 2 + [self._switch_link]
        changes += [self._move_all, self._change_cwd, self._choose_options]
        (change := self.rng.choice(changes))()
        return change.__name__

    def _edit(self):
        self._put(self._some_header(), self.rng.choice(self.texts))

    def _delete(self):
        self._some_header().unlink(missing_ok=True)

    def _link(self):
        path, target = self._some_header(), self._some_header()
        if target.exists() and not target.is_symlink() and path != target:
            path.unlink(missing_ok=True)
            if self.rng.random() < 0.7:
                path.symlink_to(os.path.relpath(target, path.parent))
            else:
                path.hardlink_to(target)

    def _unlink(self):
        """Put copies in the place of links."""
        for path in [self.root / folder / name for folder in FOLDERS for name in NAMES]:
            if path.exists() and self.rng.random() < 0.5:
                self._put(path, path.read_bytes().decode())

    def _move_header(self):
        if (path := self._some_header()).exists():
            path.replace(self.root / self.rng.choice(FOLDERS) / path.name)

    def _move_sources(self):
        folder = self.rng.choice(FOLDERS)
        names = self.rng.sample(["k.cu", "j.cu", "kernel.cu"], 3)
        for path in self.sources:
            (self.root / path).unlink()
        texts = zip(names, self.sources.values(), strict=True)
        self.sources = {f"{folder}/{n}": self._put(self.root / folder / n, t) for n, t in texts}

    def _search_elsewhere(self):
        self.folders.insert(self.rng.randint(0, len(self.folders)), self.rng.choice(SEARCHABLE))
        if len(self.folders) > 3:
            del self.folders[self.rng.randrange(len(self.folders))]

    def _switch_link(self):
        (self.root / "link").unlink()
        (self.root / "link").symlink_to(self.rng.choice(["a", "b", "c"]))

    def _move_all(self):
        """Move or copy the project. A copy leaves the original for a wrong lookup to find."""
        new = Path(f"{self.root}+")
        if self.rng.random() < 0.5:
            self.root.rename(new)
        else:
            shutil.copytree(self.root, new, symlinks=True)
        self.root = new

    def _change_cwd(self):
        self.cwd = self.rng.choice([".", "a", "src"])

    def from_cwd(self, path):
        return path if self.cwd == "." else f"../{path}"
