"""Triton's tuner, and a program that mixes the clients. All of these launch kernels."""

import shutil
from pathlib import Path

import pytest
from framework_programs import Program, cut
from support import make_key, node

pytestmark = [pytest.mark.gpu, pytest.mark.frameworks("torch", "triton")]

TUNED = """
import sys, torch, triton, triton.language as tl, triton.testing

def timed(launch, quantiles):
    launch()
    return [len(launches)] * 3  # so that the first configuration that works always wins

triton.testing.do_bench = timed  # a tuner's own `do_bench` would keep it from being stored

@triton.jit
def add(x, total, KIND: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 32)
    tl.atomic_add(total, tl.sum(tl.load(x + tl.arange(0, BLOCK))))

launches = []
triton.knobs.runtime.launch_enter_hook.add(lambda launch: launches.append(launch.get()["name"]))

def tune(blocks=(32, 64, 128, 256), kind=1):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    tuner = triton.autotune(configs, ["KIND"], reset_to_zero=["total"])(add)
    total = torch.full((1,), 7.0).cuda()
    try:
        tuner[1,](torch.ones(256).cuda(), total, kind)
        print(tuner.best_config, total.item())
    except Exception as error:
        print(repr(type(error)), error)

exec(sys.argv[1])
"""
# The first configuration wins if it compiles, and that depends on a constant outside the key.
OTHER_CONSTANTS = """
@triton.jit
def fill(original, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK * WIDTH <= 4096)
    tl.store(original, BLOCK)

def launch(width, kernel=fill, label=None):
    configs = [triton.Config({"BLOCK": block}) for block in (64, 32)]
    if label:
        configs[0].label = label
    tuner = triton.autotune(configs, [])(kernel)
    constants = {"WIDTH": width} if kernel is fill else {}
    tuner[1,](original=(out := torch.zeros(1).cuda()), n=width, **constants)
    print(out.item(), type(tuner.bench_time))

def derive(width):
    launch(width, triton.heuristics({"WIDTH": lambda arguments: arguments["n"]})(fill))

exec(sys.argv[1])
"""
MIXED = (
    TUNED.replace("exec(sys.argv[1])", "tune()")
    + """
import cupy
print(float((cupy.arange(9.0) ** 2).sum()))
x = torch.arange(4096.0 * 64).reshape(64, 4096).cuda() % 5
print(torch.compile(lambda x: ((x * 2 + 1).relu() + x.amax(0)).sum(1))(x).tolist())
print(torch.compile(lambda x: x * 3 - 1)(x)[0, :9].tolist())
"""
)


@pytest.mark.parametrize("blocks", ["(32, 64, 128, 256)", "(64, 100, 128)"])
def test_a_tuner_gives_the_same_launches_and_errors_as_alone(project, blocks):
    app, body = Program(project, TUNED), f"tune({blocks}); print(launches)"
    assert app.run(body).stdout == app.stock(body, node("stock"))


def test_a_tuning_is_kept_for_its_gpu_model_if_triton_can_store_it(project):
    app, body = Program(project, TUNED), "tune(); tune(kind=tl.float32)"
    stock = app.stock(body, node("stock"))
    assert app.run(body).stdout == stock
    new = node("new") | {"KCACHE_LAYERS": project.store}
    again = app.run("tune(); print(len(launches))", "--audit", "--strict", env=new)
    assert again.stdout.splitlines() == [stock.splitlines()[0], "1"]
    (tuning,) = [x for x in project.json("inspect", "add")["entries"] if x["emit"] == "tuning"]
    assert tuning["conditions"] == {"GPU": app.stock("print(torch.cuda.get_device_name())").strip()}


def test_a_mixed_program_is_shipped_audited_and_survives_damage(project):
    app = Program(project, MIXED)
    stock = app.stock("", node("stock"))
    assert app.run("", "--record=app.jsonl").stdout == stock
    make_key("ci")
    project.run("warm", "app.jsonl", "--strict", "--pin=v1")
    project.run("export", "v1.kcache", "--pin=v1", "--sign=ci.pem")
    new = node("new") | {"KCACHE_TRUSTED_KEYS": "ci.pub"}
    project.run("import", "v1.kcache", "--pin=v1", env=new)
    shutil.copytree("new/store", "imported")
    again = app.run("", "--audit", "--strict", env=new)
    assert again.stdout == stock and again.report["clients"].keys() >= {
        "cupy",
        "triton",
        "inductor",
    }

    hit = [
        x for x in project.json("list", env=new)["entries"] if x["hits"] and x["client"] != "cupy"
    ]
    removed = {(x["client"], x["emit"]): x for x in hit}
    assert len(removed) == 6, removed.keys()
    # Inductor finds a stored graph's tunings by another path, so one is removed by itself.
    alone = [removed.pop(("inductor", "tuning"))]
    for name, entries in (("short", removed.values()), ("untuned", alone)):
        shutil.copytree("imported", f"{name}/store")
        for path in Path(name).glob("store/*/entries/*/*/*"):
            if path.name in {entry["key"] for entry in entries}:
                path.unlink()
        short = app.run("", "--audit", "--strict", env=node(name), status=1)
        assert short.stdout == stock
        for entry in entries:
            kind = "" if entry["emit"] == "cubin" else f" [{entry['client']} {entry['emit']}]"
            assert entry["name"] + kind in short.stderr

    cut(path for path in Path("new").rglob("*") if path.suffix in (".cubin", ".so", ".best_config"))
    assert app.run("", "--audit", "--strict", env=new).stdout == stock


def test_a_kept_tuning_never_breaks_a_launch_that_would_work_alone(project):
    app = Program(project, TUNED.replace("exec(sys.argv[1])", OTHER_CONSTANTS))
    for width in (64, 128):
        body = f"launch({width}); derive({width}); launch({width}, label='mine')"
        stock = app.stock(body, node("stock"))
        layered = node(f"new{width}") | {"KCACHE_LAYERS": project.store}
        assert [app.run(body, env=env).stdout for env in (layered, None, layered)] == [stock] * 3
