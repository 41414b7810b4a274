"""Run a kcache command in a fork of a process that has already imported it.

Importing typer and kcache takes most of a short command's time, and the tests run thousands. A fork
is still a process of its own, with nothing left over from any other command.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import kcache.__main__
from kcache.cli import app

_TESTS = str(Path(__file__).parent)
_CONTEXT = multiprocessing.get_context("forkserver")
_COMMANDS = [f"kcache.cli.{path.stem}" for path in Path(app.__file__).parent.glob("[a-z]*.py")]
_CONTEXT.set_forkserver_preload([__name__, "kcache.cache.batch", "typer._adapters", *_COMMANDS])


def _read_at_start(environment):
    return {k: v for k, v in environment.items() if k.startswith(("LD_", "PYTHON", "LC_", "LANG"))}


# With this variable, each of the tests' other processes would compile kcache's modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
_AT_START = _read_at_start(os.environ)


def can_run(arguments, environment):
    """Return whether the command behaves in a fork as it would in a new interpreter."""
    is_plain = arguments[:2] != ["run", "--"] and "doctor" not in arguments
    is_alike = _read_at_start(environment) == _AT_START
    return is_plain and is_alike and not os.path.exists("kcache")  # which `python -m` would run


def run(arguments, environment):
    os.umask(umask := os.umask(0))
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _CONTEXT.Process(target=_main, args=(arguments, environment, umask, outputs))
        process.start()
        process.join(180)
        process.kill()
        texts = (path.read_text() for path in outputs)
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _main(arguments, environment, umask, outputs):
    for fd, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), fd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[:] = [os.getcwd(), *(path for path in sys.path if not path.startswith(_TESTS))]
    sys.argv = ["kcache", *arguments]
    try:
        kcache.__main__.main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing skips
