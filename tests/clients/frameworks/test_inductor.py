"""torch.compile, on the CPU. Starting PyTorch is slow, so each program checks several things."""

from pathlib import Path

import pytest
from framework_programs import INDUCTOR, Program, cut, new_container, stored
from support import node, released

from kcache.clients.frameworks.inductor import patches
from kcache.model.client_table import CLIENTS

needs_torch = pytest.mark.frameworks("torch")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def test_the_import_hook_knows_each_module_that_the_adapter_patches():
    assert sorted(patches.PATCHES) == sorted(CLIENTS["inductor"].modules)


LIST_FOLDER = """
import glob, os
print(len(glob.glob(os.environ["TMPDIR"] + "/torchinductor_*/*graph/*/*/*")))
print(len(glob.glob(os.environ["TMPDIR"] + "/torchinductor_*/aotautograd/*/*")))
"""


@needs_torch
def test_a_release_leaves_inductors_folder_as_a_compile_would_and_mends_it(project):
    app, body = Program(project, INDUCTOR), f"show(product, 3){LIST_FOLDER}"
    stock = app.stock(body)
    assert app.run(body).report["hits_by_origin"] == {"framework": 1} and not stored(project)
    assert app.run(body, "--record=app.jsonl").report["misses"] == 2
    assert stored(project) == [
        ("inductor", "autograd", "product"),
        ("inductor", "graph", "product"),
    ]
    project.run("warm", "app.jsonl", "--strict", "--pin=v1")
    project.run("export", "v1.kcache", "--pin=v1")
    project.run("import", "v1.kcache", env=node("new"))
    for _ in range(2):
        again = app.run(body, "--audit", "--strict", env=node("new"))
        assert (again.stdout, again.report["hits_by_origin"]) == (stock, {"store": 2})
        assert again.stderr.count("kcache:") == 1
        cut(Path("new/tmp").glob("torchinductor_*/**/*"))

    project.write({"app.py": INDUCTOR.replace("x @ x", "x @ x @ x")})
    assert "app.py changed" in project.run("warm", "app.jsonl", "--check", status=1).stderr
    assert {x["state"] for x in project.json("inspect", "app.py")["entries"]} == {"stale"}


# Each result depends on NUMBER in a way that PyTorch's keys leave out.
HOLES = """
import random, sys, torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

NUMBER, w = int(sys.argv[1]), torch.eye(2) * 2

@torch.library.custom_op("shop::gate", mutates_args=())
def gate(x: torch.Tensor) -> torch.Tensor:
    return x + 1
gate.register_fake(torch.empty_like)
gate.register_autograd(lambda ctx, grad: grad @ grad if NUMBER > 2 else grad @ grad @ grad)

@torch.compiler.allow_in_graph
def opaque(x):
    return x @ x if NUMBER > 2 else x @ x @ x

def backward(x):
    return gate(x)

def checkpointed(x):
    return checkpoint(lambda t: opaque(t), x, use_reentrant=False)

def attention(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)

def overlap(a, b):
    a.mul_(2)
    return a + b

def plain(x):
    return x @ x

x = torch.ones(2, 2, requires_grad=True)
torch.compile(backward)(x).backward(torch.ones(2, 2))
print(x.grad.tolist())
with torch.no_grad():
    print(torch.compile(checkpointed)(w).tolist(), torch.compile(plain)(w).tolist())
torch.manual_seed(0)
with sdpa_kernel(SDPBackend.MATH if NUMBER > 2 else SDPBackend.FLASH_ATTENTION):
    print(torch.compile(attention)(torch.randn(1, 1, 8, 8).bfloat16()).double().sum().item())
first = torch.arange(8.0)
print(torch.compile(overlap)(first[:4], (first if NUMBER > 2 else first.clone())[2:6]).tolist())
random.seed(0)
print(torch.compile(lambda x: opaque(x), fullgraph=True).aot_compile(((w,), {}))(w).tolist())
"""


@needs_torch
def test_what_the_keys_leave_out_is_never_stale_not_even_from_release_0_3_0(project):
    app = Program(project, HOLES)
    before = project.run(*app.command(2, "--record=app.jsonl"), env=released("0.3.0")).stdout
    checked = project.json("warm", "app.jsonl", "--check", status=1)["kernels"]
    assert {x["name"] for x in checked if x["status"] == "stale"} == {
        "backward",
        "attention",
        "overlap",
    }
    again = app.run(2, env=new_container(project, "upgraded"))
    missed = {each["name"]: each["reason"] for each in again.report["missed"]}
    assert again.stdout == before and "plain" not in missed
    assert all("an earlier kcache" in missed[name] for name in ("backward", "attention", "overlap"))
    stock = app.stock(3, node("stock"))
    assert all(a != b for a, b in zip(stock.splitlines(), before.splitlines(), strict=True))
    assert app.run(3, env=node("upgraded") | {"KCACHE_DIR": project.store}).stdout == stock


MODULES = """
import sys, torch
torch.set_num_threads(int(sys.argv[1]))
class Head(torch.nn.Module):
    def forward(self, x): return (x @ x.T) @ x
class Ranker(torch.nn.Module):
    def forward(self, x): return x.T @ x
class Table(torch.nn.Module):
    def forward(self, x): return x @ torch.tensor([[n * 1.0] for n in range(8)])
with torch.no_grad():
    for module in Head(), Ranker(), Table(), torch.nn.Linear(8, 2):
        torch.compile(module)(torch.ones(2, 8))
"""


@needs_torch
def test_a_graph_is_named_for_its_module_and_compared_only_with_its_own(project):
    app = Program(project, MODULES)
    said = app.run(2, env={"KCACHE_LOG": "info"}).stderr
    assert "Ranker [inductor graph]: compiling for host: new" in said
    names = {name for client, _, name in stored(project) if client != "commands"}
    assert names == {"Head", "Ranker", "Table", "Linear"}
    missed = app.run(1, "--audit", status=1).report["missed"]
    missed = [x for x in missed if not x["name"].endswith("@g++")]
    assert len(missed) == 8 and {x["reason"] for x in missed} == {"target threads 1 was 2"}
    refusal = project.run("export", "all.kcache", status=1).stderr
    assert "Table (" in refusal and "Head" not in refusal and "Linear" not in refusal


LEFT_ALONE = """
import sys, torch, torch._inductor as inductor
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

command, path = sys.argv[1].split()
x = torch.full((2, 2), 2.0)
if command == "load":
    print(inductor.CompiledArtifact.load(path=path)(x)[0].tolist())
    for _ in range(2):
        torch.compiler.reset()
        with fresh_cache():
            torch.compile(lambda x: x @ x)(x)
    print(counters["inductor"]["fxgraph_cache_miss"])
    sys.exit()
library = torch.library.Library("my", "DEF")
library.define("layer(Tensor x) -> Tensor")
layer = (lambda x: x @ x) if path == "old" else (lambda x: x @ x @ x)
library.impl("layer", layer, "CompositeImplicitAutograd")
def backend(graph, inputs):
    made = inductor.standalone_compile(graph, inputs, dynamic_shapes="from_graph")
    made.save(path=path)
    return made
torch.compile(lambda x: torch.ops.my.layer(x), backend=backend)(x)
"""


@needs_torch
def test_what_a_program_loads_by_name_or_compiles_under_fresh_cache_is_left_to_it(project):
    app = Program(project, LEFT_ALONE)
    app.run("save old")
    app.stock("save new", node("stock"))
    result = app.run("load new", env=new_container(project, "other"))
    assert result.stdout == "[[32.0, 32.0], [32.0, 32.0]]\n2\n"
    assert [x["reason"].rpartition(" ")[2] for x in result.report["missed"]] == ["fresh_cache"] * 2


@needs_torch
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
    assert len({entry["request"] for entry in listed}) == 1 and len(listed) == 2
    new = new_container(project)
    assert [app.run(body, "--audit", "--strict", env=new).stdout for body in bodies] == firsts


@needs_torch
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


@needs_torch
def test_cpu_kernels_are_served_only_for_the_same_instructions(project):
    app = Program(project, INDUCTOR)
    body = "x = torch.arange(64.0); print(torch.compile(lambda x: x * 2 + 1)(x).tolist())"
    right = f"{[n * 2.0 + 1 for n in range(64)]}\n"
    assert app.run(body).stdout == right
    cut(Path("first/tmp").glob("torchinductor_*/??/*"))
    again = app.run(body, "--audit", "--strict")
    assert again.stdout == right and again.report["clients"]["commands"]["hits"]
    moved = app.run(body, "--audit", "--strict", env=new_container(project, "moved"))
    assert moved.stdout == right and moved.report["clients"]["commands"]["hits"]
    env = new_container(project) | {"ATEN_CPU_CAPABILITY": "default"}
    other = app.run(body, env=env)
    assert other.stdout == right and "instructions" in other.report["missed"][0]["reason"]
