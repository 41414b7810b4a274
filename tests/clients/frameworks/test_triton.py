"""Triton's kernels and launchers, compiled for a named target. The tuner's tests need a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from framework_programs import TRITON, Program, artifact_files, cut
from support import make_key, node, unwrapped

pytestmark = pytest.mark.frameworks("triton")
BOTH = "kernel(); launcher()"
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
    for path, name in zip(artifact_files("new/store"), "ab", strict=True):
        shutil.copytree("new/store", f"{name}/store")
        Path(name, path.relative_to("new")).unlink()
        kernel = json.loads(project.run("inspect", path.name, "--json").stdout)["entries"][0]
        said = app.run(BOTH, "--audit", env=node(name), status=1).stderr
        assert f"{kernel['name']} [triton {kernel['emit']}]" in said and "1 kernel missed" in said


def test_what_tritons_own_folder_has_is_recorded_and_not_compiled(project, app):
    stock = app.stock(BOTH)
    result = app.run(BOTH, "--record=app.jsonl", "--audit", "--strict", env={"CC": "false"})
    assert (result.stdout, result.report["hits_by_origin"]) == (stock, {"framework": 2})
    assert project.json("warm", "app.jsonl", "--check")["cached"] == 2


@pytest.mark.parametrize("victims", ["folder", "folder, with no store", "store", "both"])
def test_files_that_were_cut_before_the_run(project, app, victims):
    stock = app.run(BOTH).stdout
    assert stock == app.stock(BOTH, node("stock"))
    if victims != "store":
        cut(path for path in FOLDER.glob("*/*") if not path.name.endswith(".json"))
    if victims in ("store", "both"):
        cut(artifact_files(project.store))
    if victims == "folder, with no store":
        shutil.rmtree(project.store)
    result = app.run(BOTH)
    assert (result.stdout, result.report["misses"]) == (
        stock,
        0 if victims in ("folder", "store") else 2,
    )
    project.run("verify")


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
    assert (report["misses"], report["hits"]) == (4 + 2, 3 * 2)


def test_a_miss_says_what_differs_from_the_nearest_kernel(project, app):
    app.run("kernel()")
    edited = TRITON.replace("* 3", "* 4")
    for source, body, said in (
        (TRITON, "kernel(capability=80)", "target sm_80 was sm_90"),
        (TRITON, "kernel(kind='*fp16')", "signature x: *fp16 was x: *fp32"),
        (TRITON, "kernel(128)", "constants BLOCK=128 was BLOCK=64"),
        (edited, "kernel()", "source text changed"),
    ):
        (missed,) = Program(project, source).run(body).report["missed"]
        assert missed["name"] == "scale" and said in missed["reason"]
    shown = project.run("inspect", "--misses").stdout
    assert (
        "another GPU: 1 kernel" in shown and "+    tl.store(x + at, tl.load(x + at) * 4)" in shown
    )
    assert "0 not built yet" in shown


def test_a_frozen_run_only_warns(project, app):
    result = app.run("kernel(); kernel(32)", "--frozen")
    assert result.stderr.count("kcache is frozen") == 1 and not artifact_files(project.store)
    app.run("kernel(16)", "--frozen", "--strict", status=1)
    app.run("kernel(8)", "--audit", "--strict", "--allow=triton")


def test_a_users_manager_is_left_alone_and_the_audit_says_so(project, app):
    manager = (
        "from triton.runtime.cache import FileCacheManager\nclass Mine(FileCacheManager): pass"
    )
    project.write({"mine.py": manager})
    body = "os.environ['TRITON_CACHE_MANAGER'] = 'mine:Mine'; kernel(); kernel(32)"
    result = app.run(body, "--audit", "--strict", "--allow=triton")
    assert result.stderr.count("triton is not covered") == 1 and not artifact_files(project.store)
    assert "not covered: triton (the program has a cache manager" in unwrapped(result.stderr)
    assert result.report["clients"] == {"ptxas": {"hits": 0, "misses": 0, "bypassed": 2}}
    app.run(body, "--audit", "--strict", status=1)


def test_an_unknown_release_and_a_python_without_kcache_are_left_alone(project, app):
    stock = app.stock("kernel()", node("stock"))
    real = Path(app.stock("print(triton.__file__)").strip())
    Path("newer/triton").mkdir(parents=True)
    for child in real.parent.iterdir():
        if child.name not in (real.name, "__pycache__"):
            Path("newer/triton", child.name).symlink_to(child)
    newer = real.read_text() + "\n__version__ = '4.0.0'"
    absent = "raise ModuleNotFoundError(name='kcache')"
    project.write({"newer/triton/__init__.py": newer, "bare/kcache/__init__.py": absent})
    for folder, said in (("newer", "not 4.0.0"), ("bare", "has no kcache")):
        inner = f'PYTHONPATH={folder}:$PYTHONPATH exec "$@"'
        command = ("--", "sh", "-c", inner, "sh", sys.executable, "app.py", "kernel()")
        result = project.run("run", *command)
        assert result.stderr.count("kcache:") == 1 and said in result.stderr
        assert result.stdout.split()[:2] == stock.split()[:2] and not artifact_files(project.store)
        assert (
            "not covered: triton"
            in project.run("run", "--audit", "--strict", *command, status=1).stderr
        )


def test_the_clients_setting_turns_it_off(project, app):
    result = app.run(
        "kernel()", "--audit", "--strict", env={"KCACHE_CLIENTS": "cupy, native"}, status=1
    )
    assert "ptxas compiled" in result.stderr and not artifact_files(project.store)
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
