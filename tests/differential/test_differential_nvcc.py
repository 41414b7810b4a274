"""Compare each of kcache's answers for nvcc, hit or miss, with bare nvcc's.

It makes a tenth of `--lookups`, since each takes a second.
"""

import os
import random
import re
from collections import Counter
from itertools import count
from pathlib import Path

import bare_nvcc
import pytest
from projects import Project

import kcache
from kcache.tools import binaries

pytestmark = [pytest.mark.nvcc, pytest.mark.long]

OPTIONS = [
    ["-DN"], ["-DN=2"], ["-D", "N=3"], ["--define-macro=N=4"], ["-UN"], ["-DM=N+1"], ["-DM=1,N=5"],
    ["-ftz=true"], ["--ftz=false"], ["--use_fast_math"], ["-fmad=false"], ["--prec-div=false"],
    ["-std=c++14"], ["--std", "c++17"], ["-dc"], ["-w"], ["-diag-suppress=177"], ["-O3"],
    ["-maxrregcount", "32"], ["-restrict"], ["-Xptxas=-O1"], ["-Xcompiler", "-DM=7"],
    ["-include", "p.h"], ["--pre-include=q.h"], ["--pre-include=d/p.h"], ["-ftz=yes"],
]  # fmt: skip
LOOKUPS_IN_A_PART = 30


def pytest_generate_tests(metafunc):
    metafunc.parametrize(
        "start", range(0, metafunc.config.getoption("lookups") // 10, LOOKUPS_IN_A_PART)
    )


def essence(binary):
    """Return a binary's code without the names of private symbols, which contain the file name."""
    if not binary:
        return None
    parts = binaries.code(binary).items()
    return sorted(re.sub(rb"\w*(_GLOBAL__N_|_INTERNAL_)\w*", b"", data) for _, data in parts)


def test_every_answer_is_nvccs(project, request, tmp_path, start):
    seed, tally = request.config.getoption("seed"), Counter()
    with kcache.Cache() as cache:
        for number in count():
            rng = random.Random(f"{seed} nvcc {start} {number}")
            made, history = Project(rng, tmp_path / f"project-{number}", OPTIONS), []
            for _ in range(10):
                os.chdir(made.root / made.cwd)
                name = made.from_cwd(next(iter(made.sources)))
                if b"\r\r\n" in Path(name).read_bytes():
                    break  # kcache normalizes a source file's line ends
                options = [*(f"-I{made.from_cwd(f)}" for f in made.folders), *made.options]
                target = "sm_90" if "-dc" in options else made.targets[0]
                kernel = kcache.Kernel(
                    Path(name), options=options, cupy_defaults=False, backend="nvcc"
                )
                (outcome,) = cache.build(kernel, arch=target)
                bare, log = bare_nvcc.compile_it(name, options, target)
                story = f"project {number} after {history}: {name} {options}\n{log}{outcome.error}"
                assert essence(outcome.binary) == essence(bare), story
                tally["compiled" if bare else "refused"] += 1
                tally["hits"] += outcome.status == "cached"
                if tally["compiled"] + tally["refused"] >= LOOKUPS_IN_A_PART:
                    request.node.user_properties.append(("differential", dict(tally)))
                    assert tally["compiled"] > 5 and tally["hits"], tally
                    return
                history.append(made.change())
                if not bare and rng.random() < 0.6:
                    break
