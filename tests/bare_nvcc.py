"""The oracle for nvcc: the one that CuPy finds, run with the caller's own arguments."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path


@functools.cache
def command():
    code = "import cupy; print(cupy.cuda.get_nvcc_path())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def compile_it(file, options, target="sm_90", cwd=None):
    """Return the binary, or None if the compile failed, and the log."""
    kind, number = target.split("_")
    start = [*command(), f"-gencode=arch=compute_{number},code=sm_{number}"]
    with tempfile.TemporaryDirectory() as folder:
        out, log = f"{folder}/out", ""
        steps = [["--cubin" if kind == "sm" else "--ptx", *options, file, "-o", out]]
        if "-dc" in options:
            rest = [option for option in options if option != "-dc"]
            steps = [[*options, file, "-o", f"{out}.o"]]
            steps.append(["--cubin", *rest, "--device-link", f"{out}.o", "-o", out])
        for step in steps:
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
            done = subprocess.run([*start, *step], cwd=cwd, **output)
            log += done.stdout
            if done.returncode:
                return None, log
        return Path(out).read_bytes(), log
