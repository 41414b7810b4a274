import importlib.util
import os
import pkgutil
import shutil
import signal
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from support import Project, node, nvrtc_library

import kcache
from kcache.clients import registry
from kcache.tools import elf
from kcache.util import driver

# Makes kcache's own deprecation warnings errors in the processes that tests start. PYTHONWARNINGS
# takes no pattern for the module, so each module is listed.
MODULES = [
    "kcache",
    "sitecustomize",
    "_kcache_startup",
    *(m.name for m in pkgutil.walk_packages(kcache.__path__, "kcache.")),
]
OWN_DEPRECATIONS = ",".join(f"error::DeprecationWarning:{module}" for module in MODULES)

pytest.register_assert_rewrite("cupy_programs")

# A shell has its background jobs ignore Ctrl-C, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--lookups", type=int, default=200, help="for the differential test")
    parser.addoption("--scenarios", type=int, default=20, help="for the scenario test")
    parser.addoption("--pairs", type=int, help="for each framework; by default one of each kind")
    parser.addoption("--steps", type=int, default=60, help="for the stateful test of pins")
    parser.addoption("--commands", type=int, default=36, help="for the test of compiler commands")
    parser.addoption("--seed", default="1", help="for all of those")


def pytest_terminal_summary(terminalreporter):
    totals = defaultdict(Counter)
    for report in terminalreporter.stats.get("passed", []):
        for name, tally in report.user_properties:
            totals[name].update(tally)
    for name, total in totals.items():
        terminalreporter.write_line(f"{name}, all as they should be: {dict(total)}")


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and not driver.gpus():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU or driver here"))
    needing = [item for item in items if item.get_closest_marker("nvcc")]
    if needing and (missing := registry.find("nvcc").compiler.missing):
        if os.environ.get("TEST_REQUIRE_NVCC"):
            raise pytest.UsageError(missing)
        for item in needing:
            item.add_marker(pytest.mark.skip(reason=missing))


@pytest.fixture(autouse=True)
def isolated_settings(request, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(
            ("KCACHE_", "AWS_", "AZURE_", "GOOGLE_", "CUPY_", "TRITON_", "TORCHINDUCTOR_", "JAX_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("KCACHE_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy-cache"))
    # With a driver, NVRTC has a cache of its own, which can give an oracle a wrong answer.
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    # The short tests cover every command. The variable also keeps them off the fork server.
    if request.node.get_closest_marker("short"):
        monkeypatch.setenv("PYTHONWARNINGS", OWN_DEPRECATIONS)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project folder, which is also the working directory, and a store beside it."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Project(tmp_path / "project", tmp_path / "store")


@pytest.fixture(scope="session")
def other_nvrtc(tmp_path_factory):
    """Return variables that load a copy of NVRTC with another build id, like a patch release."""
    library, folder = Path(nvrtc_library()), tmp_path_factory.mktemp("nvrtc")
    for companion in library.parent.glob("libnvrtc-builtins.so*"):
        (folder / companion.name).symlink_to(companion)
    with elf.mapped(str(library)) as file, open(shutil.copy(library, folder), "r+b") as copy:
        copy.seek(file.sections[".note.gnu.build-id"].offset + 16)
        copy.write(b"\xfe\xed")
    yield {"LD_PRELOAD": str(folder / library.name)}
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def frameworks(request, monkeypatch):
    """Skip unless the packages in a `frameworks` marker are here, and move their own folders."""
    markers = list(request.node.iter_markers("frameworks"))
    for package in (package for marker in markers for package in marker.args):
        if not importlib.util.find_spec(package):
            stop = pytest.fail if os.environ.get("TEST_REQUIRE_FRAMEWORKS") else pytest.skip
            stop(f"needs {package}")
    if markers:
        request.getfixturevalue("isolated_settings")
        store = request.getfixturevalue("project").store
        for name, value in (node("first") | {"KCACHE_DIR": str(store)}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # or Triton 3.9 warns
        monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # skips compiling slow probes
