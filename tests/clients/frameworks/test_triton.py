"""Triton's kernels and launchers, compiled for a named target with no GPU."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from framework_programs import TRITON, Program, artifact_files, cut, new_container, stored
from support import counts, make_key, node, pip_install, released, unwrapped

pytestmark = pytest.mark.frameworks("triton")
BOTH = "kernel(); launcher()"
WITH_LIMITS = "import limits" + TRITON.replace("* 3", "* limits.FACTOR")
LIMITS = "import triton.language as tl\nFACTOR = tl.constexpr(%d)"
FOLDER = Path("first/.triton/cache")


@pytest.fixture
def app(project):
    return Program(project, TRITON)


def test_a_new_node_compiles_nothing_with_a_signed_release(project, app):
    stock = app.stock(BOTH, node("stock"))
    first = app.run(BOTH, "--record=app.jsonl")
    assert (first.stdout, first.report["misses"]) == (stock, 2)
    assert first.report["clients"].keys() == {"triton"}  # its ptxas is not counted again
    make_key("ci")
    assert project.json("warm", "app.jsonl", "--pin=v1", "--strict")["cached"] == 2
    project.run("export", "v1.kcache", "--pin=v1", "--sign=ci.pem")
    env = node("new") | {"KCACHE_TRUSTED_KEYS": "ci.pub", "CC": "false"}
    project.run("import", "v1.kcache", "--pin=v1", env=env)
    again = app.run(BOTH, "--audit", "--strict", env=env)
    assert (again.stdout, again.report["hits_by_origin"]) == (stock, {"store": 2})
    assert "no kernel was missing; watched: " in again.stderr and "Triton" in again.stderr

    def layout(home):
        return sorted(path.relative_to(home) for path in Path(home).glob(".triton/cache/*/*"))

    assert layout("new") == layout("stock")
    assert app.stock(BOTH, env) == stock  # Triton alone can use that folder
    files = [*Path("new/store").glob("*/entries/*/*/*")]
    for path, name in zip(files, "ab", strict=True):
        shutil.copytree("new/store", f"{name}/store")
        Path(name, path.relative_to("new")).unlink()
        kernel = json.loads(project.run("inspect", path.name, "--json").stdout)["entries"][0]
        said = app.run(BOTH, "--audit", env=node(name), status=1).stderr
        assert kernel["name"] in said and "1 kernel missed" in said


def test_nothing_in_tritons_own_folder_passes_an_audit_or_enters_the_store(project, app):
    stock = app.stock(BOTH)
    (cubin,) = FOLDER.glob("*/*.cubin")
    size = cubin.stat().st_size
    cubin.write_bytes(cubin.read_bytes()[: size // 2].ljust(size, b"\0"))
    result = app.run(BOTH, env={"CC": "false"})
    assert (result.stdout, result.report["hits_by_origin"]) == (stock, {"framework": 1})
    assert stored(project) == [("triton", "cubin", "scale")]
    shutil.rmtree(project.store)
    audited = app.run(BOTH, "--audit", status=1)
    assert (audited.stdout, audited.report["misses"]) == (stock, 2)


@pytest.mark.parametrize("victims", ["folder", "folder, with no store", "store"])
def test_files_that_were_cut_before_the_run(project, app, victims):
    stock = app.stock(BOTH, node("stock"))
    assert app.run(BOTH).stdout == stock
    if victims == "store":
        cut(project.store.glob("*/entries/*/*/*"))
    else:
        cut(path for path in FOLDER.glob("*/*") if not path.name.endswith(".json"))
    if victims == "folder, with no store":
        shutil.rmtree(project.store)
    result = app.run(BOTH)
    assert (result.stdout, result.report["misses"]) == (stock, 0 if victims == "folder" else 2)
    project.run("verify")


def test_a_constant_in_another_module_reaches_the_key_and_the_recording(project):
    app = Program(project, WITH_LIMITS)
    project.write({"limits.py": LIMITS % 3, "unrelated.py": ""})
    app.run("import unrelated; kernel()", "--record=app.jsonl")
    check = ("warm", "app.jsonl", "--arch=90", "--check", "--strict")
    project.write({"unrelated.py": "x = 1"})
    project.run(*check)
    assert [x["state"] for x in project.json("inspect", "limits.py")["entries"]] == ["fresh"]

    project.write({"limits.py": LIMITS % 2222})
    assert "limits.py changed" in project.run(*check, status=1).stderr
    assert [x["state"] for x in project.json("inspect", "limits.py")["entries"]] == ["stale"]
    app.run("sys.exit(3)", "--record=app.jsonl", status=3)
    assert "dense<3.0" in Path("app.jsonl").read_text()
    result = app.run("kernel()", "--record=app.jsonl", env=new_container(project))
    assert result.stdout == app.stock("kernel()", node("stock"))
    assert "dense<3.0" not in Path("app.jsonl").read_text()
    assert project.json(*check)["cached"] == 1


def test_a_recording_is_built_for_other_targets_and_rebuilt(project, app):
    app.run("kernel()", "--record=app.jsonl", "--cache-dir=elsewhere")
    assert str(project.root) not in Path("app.jsonl").read_text()
    assert counts(project.json("warm", "app.jsonl", "--arch=80,90", "--strict")) == (2, 0, 0)
    assert counts(project.json("warm", "--from-store", "--arch=100", "--strict")) == (1, 0, 0)
    body = "for n in 80, 90, 100: kernel(capability=n)"
    result = app.run(body, "--audit", "--strict", env=new_container(project))
    assert result.stdout == app.stock(body, node("stock"))
    verified = project.json("verify", "--rebuild")
    assert (verified["rebuilt"], verified["problems"]) == (3, [])


def test_a_recording_is_looked_ahead_from(project, app):
    app.run("kernel(); kernel(32)", "--record=app.jsonl", "--cache-dir=elsewhere")
    waiting = "import glob, time\nwhile len(glob.glob(sys.argv[2])) < 2: time.sleep(0.1)"
    command = app.command(waiting, "--warm=app.jsonl")
    project.run(*command, f"{project.store}/v2/entries/*/*/*", env={"KCACHE_ARCH": "sm_90"})
    project.run("warm", "app.jsonl", "--arch=90", "--check")


@pytest.mark.parametrize(
    "option", ['ptx_options=\\"-o /tmp/x\\"', 'ir_override=\\"x.ptx\\"', 'LD_PRELOAD=\\"x\\"']
)
def test_a_recording_may_not_name_a_file_or_a_program(project, option):
    record = f'{{"tool": "triton", "library": "triton", "options": ["{option}"], "source": ""}}'
    project.write({"r.jsonl": '{"format": "kcache-recording", "version": 4}\n' + record + "\n"})
    assert "may not pass" in project.run("warm", "r.jsonl", "--arch=90", status=2).stderr


def test_a_moved_file_hits_with_the_first_path_in_its_line_table(project, app):
    body = "print(kernel().asm['ptx'].count(sys.argv[2]))"
    app.run("kernel()")
    project.write({'a "ü/other.py': TRITON})
    command = ("--", sys.executable, 'a "ü/other.py', body, f"{project.root}/app.py")
    assert project.run("run", "--audit", *command, env=new_container(project)).stdout.endswith(
        "\n1\n"
    )


def test_a_kernel_that_was_stored_without_its_ir_in_the_folder_still_has_it(project, app):
    app.run("kernel()", env={"TRITON_STORE_BINARY_ONLY": 1})
    result = app.run("kernel()", "--audit", env=new_container(project))
    assert result.stdout == app.stock("kernel()", node("stock")) and "'ptx'" in result.stdout


OTHER_SOURCES = """
import shutil
from triton.experimental import gluon
from triton.experimental.gluon import _runtime, language as gl
from triton.language.extra import libdevice

@gluon.jit
def laid_out(x):
    gl.store(x + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])), 1.0)

@triton.jit
def power(x):
    tl.store(x, libdevice.pow(tl.load(x), 3.0))

def show(source, **options):
    made = triton.compile(source, GPUTarget("cuda", 80, 32), options)
    print(hashlib.sha256(repr([made.asm, made.metadata]).encode()).hexdigest())

nvidia = triton.__path__[0] + "/backends/nvidia"
os.environ["TRITON_PTXAS_PATH"] = nvidia + "/bin/ptxas-blackwell"  # as PyTorch sets it to its own
open("scale.ttir", "w").write(kernel(capability=80).asm["ttir"])
show("scale.ttir", num_warps=8)
show(_runtime.GluonASTSource(laid_out, {"x": "*fp32"}))
library = shutil.copy(nvidia + "/lib/libdevice.10.bc", "mine.bc")
show(ASTSource(power, {"x": "*fp32"}), extern_libs={"libdevice": library})
"""


def test_gluon_a_file_of_ir_a_library_and_another_ptxas_are_built_from_a_recording(project):
    app = Program(project, TRITON.replace("exec(sys.argv[1])", OTHER_SOURCES))
    stock = app.stock("", node("stock"))
    assert app.run("", "--record=app.jsonl", "--cache-dir=elsewhere").stdout == stock
    assert counts(project.json("warm", "app.jsonl", "--strict")) == (4, 0, 0)
    assert app.run("", "--audit", "--strict", env=new_container(project)).stdout == stock
    assert "can't be built for sm_90" in project.run("warm", "app.jsonl", "--arch=90").stderr


HOOK = """
from triton.backends.nvidia.compiler import CUDABackend as B
B.make_ptx = lambda *args, real=B.make_ptx: real(*args) + "// mine"
"""


@pytest.mark.parametrize(
    ("before", "env"),
    [(HOOK, {}), ("", {"NVPTX_ENABLE_DUMP": 1}), ("", {"TRITON_OVERRIDE_ARCH": "sm80"})],
    ids=["hooked", "dumped", "overridden"],
)
def test_a_compile_that_the_program_steers_is_a_bypass(project, app, before, env):
    app.run("kernel()")
    body = f"{before}kernel()"
    result = app.run(body, "--audit", env=new_container(project) | env, status=1)
    assert result.stdout == app.stock(body, node("stock") | env)
    assert result.report["clients"] == {"triton": {"hits": 0, "misses": 0, "bypassed": 1}}


BAD_ASSEMBLY = """
@triton.jit
def bad(x):
    tl.store(x, tl.inline_asm_elementwise("no.such $0;", "=r", [], tl.int32, False, 1))
try: triton.compile(ASTSource(bad, {"x": "*i32"}), target=GPUTarget("cuda", 90, 32))
except Exception as error: print(type(error).__name__)
"""


def test_an_error_in_the_back_end_is_tritons_own_each_time(project):
    app = Program(project, TRITON.replace("exec(sys.argv[1])", BAD_ASSEMBLY))
    stock = app.stock("", node("stock")).splitlines()[-1]
    assert stock.startswith("PTXASError")
    assert [app.run("").stdout.splitlines()[-1] for _ in range(2)] == [stock, stock]


def test_install_serves_records_and_logs(project, app):
    body = "import kcache; kcache.install(record='app.jsonl'); kernel()"
    said = project.run("app.py", body, program=[sys.executable], env={"KCACHE_LOG": "info"}).stderr
    assert "scale: compiling for sm_90: new" in said
    assert project.json("warm", "app.jsonl", "--arch=90", "--check", "--strict")["cached"] == 1


def test_a_library_that_reads_the_programs_headers_is_left_to_triton(project, app):
    source = TRITON.replace("(42)", "(ANSWER)").replace(
        "<Python.h>", "<Python.h>\n#include <answer.h>"
    )
    app = Program(project, source.replace('"launcher")\n', '"launcher", include_dirs=["."])\n'))
    for answer in (1, 2):
        project.write({"answer.h": f"#define ANSWER {answer}"})
        assert (
            app.run("launcher()", env=new_container(project, f"c{answer}")).stdout == f"{answer}\n"
        )


def test_a_kernel_of_release_0_3_0_hits_if_it_has_the_same_ir(project):
    app = Program(project, WITH_LIMITS)
    project.write({"limits.py": LIMITS % 3})
    app.stock("kernel(16)")  # which that release takes from Triton's folder
    project.run(*app.command(f"{BOTH}; kernel(16)"), env=released("0.3.0"))
    result = app.run(f"{BOTH}; kernel(16)", env=new_container(project))
    assert result.stdout == app.stock(f"{BOTH}; kernel(16)", node("stock"))
    assert (result.report["hits"], result.report["misses"]) == (2, 1)
    project.write({"limits.py": LIMITS % 2222})
    result = app.run("kernel()", env=new_container(project, "edited"))
    assert result.stdout == app.stock("kernel()", node("edited-stock"))
    assert "an earlier kcache stored it" in result.report["missed"][0]["reason"]


def test_files_that_are_cut_and_deleted_during_the_run(project, app):
    body = "module = launcher()\nfor _ in range(150): kernel(); print(module.answer())"
    stock = app.stock(body, node("stock"))
    running = project.start(*app.command(body), stdout=open("out", "w"))  # noqa: SIM115
    vandalise = "find . -type f -exec truncate -s 99 {} +; sleep 0.02; rm -rf ./*; sleep 0.02"
    while running.poll() is None:
        if FOLDER.exists():
            subprocess.run(vandalise, shell=True, cwd=FOLDER, capture_output=True)
    running.communicate()
    assert running.returncode == 0
    assert Path("out").read_text() == stock


def test_ranks_compile_each_kernel_once_and_a_failure_keeps_nobody_waiting(project, app):
    body = "try: kernel(1)\nexcept Exception as error: kept = error; print(error)\n" + BOTH
    stock = app.stock(body, node("stock"))
    ranks = 'for n in 1 2 3 4; do TRITON_CACHE_DIR=rank$n "$@" > out$n & done; wait'
    project.run(
        "run", "--report=r.json", "--", "sh", "-c", ranks, "sh", sys.executable, "app.py", body
    )
    assert {path.read_text() for path in Path().glob("out?")} == {stock}
    report = json.loads(Path("r.json").read_text())
    assert (report["misses"], report["hits"]) == (2, 3 * 2)


def test_a_miss_says_what_differs_from_the_nearest_kernel(project, app):
    app.run("kernel()")
    edited = TRITON.replace("* 3", "* 4")
    for source, body, said in (
        (TRITON, "kernel(capability=80)", "target sm_80 is not built, only sm_90"),
        (edited, "kernel()", "source scale changed"),
        (edited, "kernel(128)", "new"),
    ):
        (missed,) = Program(project, source).run(body).report["missed"]
        assert missed["name"] == "scale" and said in missed["reason"]
    shown = project.run("inspect", "--misses").stdout
    assert "another GPU: 1 kernel" in shown and "other constants or types: 1 kernel" in shown
    assert "a changed source: 1 kernel" in shown and "arith.constant dense<4.0" in shown
    assert "0 not built yet" in shown


def test_a_frozen_run_only_warns(project, app):
    result = app.run("kernel(); kernel(32)", "--frozen")
    assert result.stderr.count("kcache is frozen") == 1 and not stored(project)
    app.run("kernel(16)", "--frozen", "--strict", status=1)
    app.run("kernel(8)", "--audit", "--strict", "--allow=triton")


def test_a_users_manager_is_left_alone_and_the_audit_says_so(project, app):
    manager = (
        "from triton.runtime.cache import FileCacheManager\nclass Mine(FileCacheManager): pass"
    )
    project.write({"mine.py": manager})
    body = "os.environ['TRITON_CACHE_MANAGER'] = 'mine:Mine'; kernel(); kernel(32)"
    result = app.run(body, "--audit", "--strict", "--allow=triton")
    assert result.stderr.count("triton is not covered") == 1 and not stored(project)
    assert "not covered: triton (the program has a cache manager" in unwrapped(result.stderr)
    assert result.report["clients"] == {"ptxas": {"hits": 0, "misses": 0, "bypassed": 2}}
    app.run(body, "--audit", "--strict", status=1)


def test_a_newer_release_is_served_unless_it_lacks_what_the_adapter_needs(project, app):
    stock = app.stock("kernel()", node("stock"))
    real = Path(app.stock("print(triton.__file__)").strip())
    newer = real.read_text().replace("__version__ =", "__version__ = '4.0.0' #")
    for folder, change in (("newer", ""), ("unlike", "del runtime.Autotuner.check_disk_cache")):
        project.write({f"{folder}/triton/__init__.py": f"{newer}\n{change}"})
        for child in real.parent.iterdir():
            if child.name not in (real.name, "__pycache__"):
                Path(folder, "triton", child.name).symlink_to(child)
    project.write({"bare/kcache/__init__.py": "raise ModuleNotFoundError(name='kcache')"})

    def run(folder, *flags, **how):
        inner = f'PYTHONPATH=$PWD/{folder}:$PYTHONPATH exec "$@"'
        command = ("--", "sh", "-c", inner, "sh", sys.executable, "app.py", "kernel()")
        return project.run("run", *flags, *command, **how)

    for folder, said in (("unlike", "no function check_disk_cache"), ("bare", "has no kcache")):
        result = run(folder)
        assert result.stderr.count("kcache:") == 1 and said in result.stderr
        assert result.stdout.split()[:2] == stock.split()[:2] and not stored(project)
        assert "not covered: triton" in run(folder, "--audit", "--strict", status=1).stderr
    assert run("newer").stderr == ""
    assert project.json("inspect", "scale")["entries"][0]["compiler"].startswith("Triton 4.0.0")


def test_the_clients_setting_turns_it_off(project, app):
    result = app.run(
        "kernel()", "--audit", "--strict", env={"KCACHE_CLIENTS": "cupy, native"}, status=1
    )
    assert "ptxas compiled" in result.stderr and not stored(project)
    assert result.report["not_covered"] == {"triton": "the clients setting leaves it out"}


def test_a_store_that_cannot_be_written_or_a_bad_setting_costs_one_warning(project, app):
    stock = app.stock(BOTH, node("stock"))
    for body, env in (
        (BOTH, {"KCACHE_DIR": "/dev/null/x"}),
        (f"os.environ['KCACHE_MAX_SIZE'] = 'x'; {BOTH}", {}),
    ):
        result = app.run(body, env=env)
        assert result.stdout == stock and result.stderr.count("kcache:") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_host_code_comes_only_from_those_who_are_trusted(project, app, tmp_path):
    pytest.importorskip("obstore")
    remote = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    app.run(BOTH, "--record=app.jsonl")
    project.run("warm", "app.jsonl", "--pin=v1")
    project.run("push", "--pin=v1", env=remote)
    for path in artifact_files(project.store):
        os.chown(path, 61002, 61002)

    def misses(name, env):
        return [each["name"] for each in app.run(BOTH, env=node(name) | env).report["missed"]]

    assert misses("layered", {"KCACHE_LAYERS": project.store}) == []
    assert misses("fetching", remote) == ["launcher"]
    project.run("pull", "v1", env=node("pulled") | remote)
    assert misses("pulled", {}) == []
    make_key("ci")
    assert (
        "another user owns it"
        in project.run("push", "--pin=v1", "--sign=ci.pem", env=remote, status=1).stderr
    )
    project.run("push", "--pin=v1", "--sign=ci.pem", env=node("pulled") | remote)
    assert misses("signed", remote | {"KCACHE_TRUSTED_KEYS": "ci.pub"}) == []
    shared = {"KCACHE_DIR": project.store}
    assert [misses(name, shared) for name in ("sharing", "again")] == [["launcher"], []]


def test_doctor_says_if_a_framework_is_newer_than_those_tested(project):
    env = pip_install(project.root / "site", "jax", "99.0", {"jax/__init__.py": ""})
    checks = {x["subject"]: x for x in project.json("doctor", env=env)["checks"]}
    assert checks["JAX"]["detail"].startswith("99.0, newer than those tested")
    assert checks["Triton"]["detail"].startswith(version("triton"))
