"""torch.compile and JAX, on the CPU."""

import re
import shutil
from pathlib import Path

import pytest
from framework_programs import INDUCTOR, JAX, Program, artifact_files, cut
from support import REPOSITORY, node, unwrapped

from kcache.clients.frameworks.inductor import patches as inductor


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("KCACHE_CLIENTS", "native,inductor,jax")


def kinds(project):
    return sorted((x["client"], x["emit"], x["name"]) for x in project.json("list")["entries"])


@pytest.mark.frameworks("torch")
def test_torch_compile_on_a_new_node_compiles_no_graph(project):
    app, body = Program(project, INDUCTOR), "show(product, 3)"
    stock = app.stock(body)
    adopted = app.run(body, "--record=app.jsonl", "--audit", "--strict")
    assert (adopted.stdout, adopted.report["hits_by_origin"]) == (stock, {"framework": 2})
    assert kinds(project) == [("inductor", "autograd", "product"), ("inductor", "graph", "product")]
    project.run("warm", "app.jsonl", "--strict", "--pin=v1")
    project.run("export", "v1.kcache", "--pin=v1")
    project.run("import", "v1.kcache", env=node("new"))
    again = app.run(body, "--audit", "--strict", env=node("new"))
    assert (again.stdout, again.report["hits_by_origin"]) == (stock, {"store": 2})
    assert again.stderr.count("\n") == 1

    cut(artifact_files("new/store"))
    result = app.run(body, "--audit", env=node("new"), status=1)
    assert result.stdout == stock
    assert "product [inductor graph]" in result.stderr and "[inductor autograd]" in result.stderr
    missed = app.run("show(product, 3, dtype=torch.float64)").report["missed"]
    assert len(missed) == 2 and any("signature torch.float64" in x["reason"] for x in missed)


@pytest.mark.frameworks("torch")
def test_graphs_with_one_key_and_other_guards_are_all_kept(project):
    app = Program(project, INDUCTOR)
    # Inductor guards on whether 32-bit indices will do. A pass that adds a guard is cheaper to run.
    guarded = """
from torch._inductor.custom_graph_pass import CustomGraphPass
class Guard(CustomGraphPass):
    def __call__(self, graph):
        values = (node.meta.get("val") for node in graph.nodes)
        bool(next(v for v in values if isinstance(v, torch.Tensor)).shape[0] > 4)
    def uuid(self): return 1
torch._inductor.config.post_grad_custom_post_pass = Guard()
"""
    bodies = [f"{guarded}show(product, {size})" for size in (3, 5)]
    firsts = [app.run(body).stdout for body in bodies]
    listed = project.json("list")["entries"]
    assert len({entry["request"] for entry in listed}) == 2 and len(listed) == 4
    new = node("new") | {"KCACHE_DIR": project.store}
    assert [app.run(body, "--audit", "--strict", env=new).stdout for body in bodies] == firsts
    assert firsts[1] == app.stock(bodies[1], node("stock"))


@pytest.mark.frameworks("torch")
def test_what_inductor_does_not_cache_fails_an_audit(project):
    app, body = Program(project, INDUCTOR), "show(product, 3)"
    result = app.run(body, "--audit", env={"TORCHINDUCTOR_FX_GRAPH_CACHE": 0}, status=1)
    assert result.report["clients"]["inductor"]["bypassed"] == 1
    own_remote = """
from torch._inductor import remote_cache as r
class Mine(r.RemoteCacheBackend):
    def _get(self, key): pass
    def _put(self, key, data): print("kept")
r.RemoteFxGraphCache.backend_override_cls = Mine
"""
    result = app.run(own_remote + body, env={"TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": 1})
    assert "kept" in result.stdout and result.stderr.count("inductor is not covered") == 1


def test_the_import_hook_knows_each_module_that_the_adapter_patches():
    source = (REPOSITORY / "kcache/run/site/sitecustomize.py").read_text()
    assert sorted(inductor.PATCHES) == sorted(re.findall(r'"([\w.]+)": "inductor"', source))


@pytest.mark.frameworks("jax")
def test_jax_hits_wherever_the_store_is(project):
    app = Program(project, JAX)
    stock = app.stock("show()")
    first = app.run("show()", "--record=app.jsonl")
    assert (first.stdout, kinds(project)) == (stock, [("jax", "executable", "jit_loss")])
    shutil.copytree(project.store, "new/store")
    again = app.run("show()", "--audit", "--strict", env=node("new"))
    assert (again.stdout, again.report["hits"], again.stderr.count("\n")) == (stock, 1, 1)
    said = app.run("show(5)", "--audit", status=1).stderr
    assert "jit_loss [jax executable]" in said and "tensor<5xf32>" in said
    cut(artifact_files(project.store))
    assert app.run("show()").stdout == stock
    project.run("warm", "app.jsonl", "--check")


@pytest.mark.frameworks("jax")
def test_a_jax_function_with_a_callback_gives_the_same_each_time(project):
    app = Program(project, JAX)
    body = "print(jax.jit(lambda x: jax.pure_callback(lambda y: y + 1, x, x))(numpy.float32(1)))"
    stock = app.stock(body)
    for _ in range(2):
        result = app.run(body)
        assert (result.stdout, result.stderr) == (stock, "")


@pytest.mark.frameworks("jax")
def test_a_users_own_jax_cache_is_left_alone(project):
    body = "jax.config.update('jax_compilation_cache_dir', 'mine'); show(); show(5)"
    env = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    result = Program(project, JAX).run(body, "--audit", env=env)
    assert len(list(Path("mine").glob("*-cache"))) == 2 and not artifact_files(project.store)
    assert "not covered: jax (the program has" in unwrapped(result.stderr)


@pytest.mark.frameworks("torch")
def test_cpu_kernels_are_served_only_for_the_same_instructions(project):
    app = Program(project, INDUCTOR)
    body = "x = torch.arange(64.0); print(torch.compile(lambda x: x * 2 + 1)(x).tolist())"
    right = f"{[n * 2.0 + 1 for n in range(64)]}\n"
    assert app.run(body).stdout == right
    shutil.rmtree(next(Path("first/tmp").glob("torchinductor_*")) / "fxgraph")
    assert "CPU kernels" in app.run(body, "--audit", "--strict").report["not_covered"]
    env = node("other") | {"KCACHE_DIR": project.store, "ATEN_CPU_CAPABILITY": "default"}
    other = app.run(body, env=env)
    assert other.stdout == right and "instructions" in other.report["missed"][0]["reason"]


@pytest.mark.frameworks("jax")
def test_jax_is_left_alone_when_it_dumps_or_serializes(project):
    app = Program(project, JAX)
    app.run("show()")
    dumping = app.run("show()", env={"XLA_FLAGS": "--xla_dump_to=dump"})
    serializing = app.run("import jax.experimental.serialize_executable; show()")
    assert all(each.report["not_covered"].keys() == {"jax"} for each in (dumping, serializing))
    assert any(Path("dump").glob("*after_optimizations*"))
