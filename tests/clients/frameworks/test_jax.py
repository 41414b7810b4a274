"""JAX, on the CPU."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from framework_programs import JAX, Program, artifact_files, cut, new_container, stored
from support import node, released

pytestmark = pytest.mark.frameworks("jax")
PRIVATE = """
secret = numpy.frombuffer(b"k" * 31 + b"!", numpy.uint8)
def mask(x): return x ^ secret
def noise(key): return jax.random.normal(jax.random.wrap_key_data(key), (4,))
print(jax.jit(mask)(numpy.zeros(32, numpy.uint8)), jax.jit(noise)(numpy.ones(2, "uint32")))
"""


@pytest.fixture
def app(project, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return Program(project, JAX)


def test_jax_hits_wherever_the_store_is(project, app):
    stock = app.stock("show()")
    first = app.run("show()", "--record=app.jsonl")
    assert (first.stdout, stored(project)) == (stock, [("jax", "executable", "jit_loss")])
    shutil.copytree(project.store, "new/store")
    again = app.run("show()", "--audit", "--strict", env=node("new"))
    assert (again.stdout, again.report["hits"], again.stderr.count("\n")) == (stock, 1, 1)
    said = app.run("show(5)", "--audit", status=1).stderr
    assert "jit_loss [jax executable]" in said and "tensor<5xf32>" in said
    cut(artifact_files(project.store))
    assert app.run("show()").stdout == stock
    project.run("warm", "app.jsonl", "--check")


PARTITIONED = """
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec
jax.config.update("jax_num_cpu_devices", 2)
twice = custom_partitioning(lambda x: x * 2)
def partition(mesh, given, result):
    return mesh, lambda x: x * 2, given[0].sharding, (given[0].sharding,)
twice.def_partition(partition, sharding_rule="i -> i")
sharding = NamedSharding(Mesh(jax.devices(), "i"), PartitionSpec("i"))
print(numpy.asarray(jax.jit(twice)(jax.device_put(numpy.ones(4, "float32"), sharding))))
"""
CALLBACK = "print(jax.jit(lambda x: jax.pure_callback(numpy.asarray, x, x))(numpy.float32(1)))"
DUMP = """
import glob, os
folder = os.environ["HOME"] + "/dump"
jax.jit(lambda x: x * 5, compiler_options={"xla_dump_to": folder})(numpy.float32(1))
print(len(glob.glob(folder + "/*")))
"""


@pytest.mark.parametrize(
    ("body", "why"),
    [(PARTITIONED, "custom_partitioning"), (CALLBACK, "calls back"), (DUMP, "xla_dump_to")],
    ids=["partitioned", "callback", "dump"],
)
def test_a_compile_with_effects_or_an_address_is_a_bypass(project, app, body, why):
    stock = app.stock(body, node("stock"))
    for name in "ab":
        result = app.run(body, env=new_container(project, name))
        assert (result.stdout, result.stderr, stored(project)) == (stock, "", [])
        assert [why in each["reason"] for each in result.report["missed"]] == [True]


def test_a_flag_that_dumps_gives_its_dump_although_the_store_has_the_executable(project, app):
    app.run("show()")
    assert app.run("show()", env={"XLA_FLAGS": "--xla_dump_to=dump"}).report["bypassed"] == 1
    assert any(Path("dump").glob("*after_optimizations*"))


SERIALIZING = """
x = numpy.arange(4, dtype="float32")
compiled = loss.lower(x).compile()
from jax.experimental.serialize_executable import deserialize_and_load, serialize
print(deserialize_and_load(*serialize(compiled))(x))
loaded = compiled.runtime_executable()
again = loaded.client.deserialize_executable(loaded.serialize(), loaded.local_devices())
print(again.execute([jax.device_put(x)]))
"""


def test_a_served_executable_serializes_by_any_route(project, app):
    stock = app.stock(SERIALIZING, node("stock"))
    results = [app.run(SERIALIZING) for _ in range(2)]
    assert [(x.stdout, x.report["hits"]) for x in results] == [(stock, 0), (stock, 1)]


def test_a_folder_of_the_programs_own_is_used_beside_the_store(project, app):
    stock = app.stock("show()", node("stock"))

    def origins(folder, *flags, **how):
        env = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
        result = app.run("show()", *flags, env=env, **how)
        assert result.stdout == stock
        return result.report["hits_by_origin"]

    assert (origins("first-folder"), origins("mine", "--audit")) == ({}, {"store": 1})
    assert origins("mine", "--cache-dir=empty") == {"framework": 1}
    assert not artifact_files("empty")
    assert origins("mine", "--cache-dir=empty", "--audit", status=1) == {}


def test_an_executable_with_the_programs_arrays_stays_private(project, app, tmp_path):
    pytest.importorskip("obstore")
    project.store.mkdir()
    project.store.chmod(0o775)  # shared with a group, for which kcache would make files readable
    app.run(PRIVATE, "--record=app.jsonl")
    names = {x["key"]: x["name"] for x in project.json("list")["entries"]}
    modes = {names[x.name]: stat.S_IMODE(x.stat().st_mode) for x in artifact_files(project.store)}
    assert modes["jit_mask"] == 0o600 and modes["jit_noise"] & stat.S_IRGRP
    project.run("warm", "app.jsonl", "--pin=v1")
    env = {"KCACHE_REMOTE": f"file://{tmp_path}/remote"}
    for command in (["export", "all.kcache"], ["push"], ["push", "--pin=v1"]):
        said = project.run(*command, env=env, status=1).stderr
        assert "jit_mask (" in said and "jit_noise" not in said and "--with-data" in said
    assert not os.path.exists("all.kcache") and not list(tmp_path.glob("remote/*"))
    project.run("push", "--pin=v1", "--with-data", env=env)
    project.run("pull", "v1", env=node("new") | env)
    assert sorted(x.stat().st_mode & 0o077 == 0 for x in artifact_files("new/store")) == [
        False,
        True,
    ]
    app.run(PRIVATE, "--audit", "--strict", env=node("new"))


def test_recording_again_drops_what_an_edit_has_outdated(project, app):
    app.run("show()", "--record=app.jsonl", "--cache-dir=elsewhere")
    app = Program(project, JAX.replace("** 2", "** 3"))
    project.run("warm", "app.jsonl", "--cache-dir=elsewhere", "--check", status=1)
    app.run("show()", "--record=app.jsonl")
    assert project.json("warm", "app.jsonl", "--strict", "--pin=v2")["cached"] == 1


def test_a_miss_reads_only_the_heads_of_its_neighbours(project, app):
    scaled = "f = lambda t: jax.jit(lambda x: x * t)(numpy.float32(1))\n"
    app.run(scaled + "f(numpy.random.default_rng(0).random(4 << 20, 'f'))")
    project.run("stats")
    read = "int(open('/proc/self/io').read().split()[1])"
    result = app.run(f"{scaled}f(2); before = {read}; f(3); print({read} - before)")
    assert int(result.stdout) < 4 << 20
    assert "signature" in result.report["missed"][0]["reason"]


def test_an_executable_of_release_0_3_0_hits_unless_others_could_read_its_data(project, app):
    project.run(*app.command(PRIVATE), env=released("0.3.0"))
    refusal = project.run("export", "all.kcache", status=1).stderr
    assert "jit_mask (" in refusal and "jit_noise" not in refusal
    result = app.run(PRIVATE, env=new_container(project))
    assert result.stdout == app.stock(PRIVATE, node("stock"))
    ((name, reason),) = [(x["name"], x["reason"]) for x in result.report["missed"]]
    assert name == "jit_mask" and "an earlier kcache" in reason


def test_install_serves_a_framework_that_is_imported_later(project):
    program = "import kcache; kcache.Cache('mine').install(); import jax; jax.jit(abs)(1.0)"
    project.run("-c", program, program=[sys.executable], env={"JAX_PLATFORMS": "cpu"})
    assert len(artifact_files("mine")) == 1
