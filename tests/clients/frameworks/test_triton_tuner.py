"""`triton.autotune`, with a stand-in for the driver. test_on_a_gpu.py runs the same paths."""

import os
from importlib.metadata import version

import pytest
from framework_programs import TUNER, Program, new_container, stored
from support import node

pytestmark = pytest.mark.frameworks("triton")
TUNED, SERVED = "[4, 2, 8, 2]", "[2]"


@pytest.fixture
def app(project):
    return Program(project, TUNER)


def launches(result):
    return [line for line in result.stdout.splitlines() if line.startswith("[")]


def test_a_tuning_that_was_not_asked_for_is_served_only_from_a_pin_or_a_layer(project, app):
    stock = app.stock("tune()", node("stock"))
    assert app.run("tune()", "--record=app.jsonl").stdout == stock
    again = app.run("tune()", env=new_container(project))
    assert again.stdout == stock and "needs a pin or a layer" in again.report["missed"][0]["reason"]
    assert not list(project.root.glob("*/.triton/cache/*/*.autotune.json"))
    layered = app.run("tune()", env=node("layered") | {"KCACHE_LAYERS": project.store})
    project.run("warm", "app.jsonl", "--arch=90", "--strict", "--pin=v1")
    pinned = app.run("tune()", "--audit", "--strict", env=new_container(project, "pinned"))
    assert launches(layered) == launches(pinned) == [SERVED]


def test_a_tuning_that_was_asked_for_is_served_from_the_store(project, app):
    asking = {"TRITON_CACHE_AUTOTUNING": 1}
    assert launches(app.run("tune()", env=asking)) == [TUNED]
    assert launches(app.run("tune()", env=new_container(project) | asking)) == [SERVED]


def test_a_tuning_is_never_kept_against_the_programs_wish_or_for_its_own_benchmark(project, app):
    body = """
tune(cache_results=False)
tune(do_bench=lambda launch, quantiles: [-x for x in by_warps(launch, quantiles)])
tune(do_bench=lambda launch, quantiles: by_warps(launch, quantiles), cache_results=True)
"""
    assert launches(app.run(body)) == [TUNED, "[4, 2, 8, 8]", TUNED]
    assert {kind for _, kind, _ in stored(project)} == {"cubin"}


BENCH = """
def wrapping(inner, sign=1):
    def bench(launch, quantiles):
        measure = inner or __import__("triton").runtime.driver.active.get_benchmarker()
        return [sign * x for x in measure(launch, quantiles)]
    return bench
"""


def test_a_packages_benchmark_is_kept_if_asked_for_and_only_while_it_is_the_same(project, app):
    project.write({"site/bench.py": BENCH, "site/bench-1.0.dist-info/RECORD": "bench.py,,"})
    path = {"PYTHONPATH": os.pathsep.join([f"{project.root}/site", os.getenv("PYTHONPATH", "")])}
    calls = ["wrapping(None), cache_results=True", "wrapping(None, -1), cache_results=True"]
    calls += ["wrapping(by_warps, 2), cache_results=True", "wrapping(None, 3)"]
    body = "from bench import wrapping\n" + "".join(
        f"tune((4, 2, 8, {extra}), do_bench={call})\n"
        for extra, call in zip((1, 16, 32, 1), calls, strict=True)
    )
    first = launches(app.run(body, "--record=app.jsonl", env=path))
    project.run("warm", "app.jsonl", "--arch=90", "--pin=v1")
    assert launches(app.run(body, env=new_container(project) | path)) == ["[1]", "[16]", *first[2:]]
    reversed_ = body.replace("wrapping(None)", "wrapping(None, -1)")
    assert (
        launches(app.run(reversed_, env=new_container(project, "a") | path))[0] == "[4, 2, 8, 1, 8]"
    )
    upgrade = f"open('site/bench.py', 'w').write({BENCH.replace('sign * x', '-sign * x')!r})"
    app.run(body.replace("\n", f"\n{upgrade}\n", 1), env=new_container(project, "living") | path)
    edited = launches(app.run(body, env=new_container(project, "b") | path))
    assert edited[:2] == ["[4, 2, 8, 1, 8]", "[4, 2, 8, 16, 2]"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_each_front_end_runs_once_and_on_the_tuners_own_thread(project, app):
    body = """
import threading, warnings
from triton.compiler import code_generator
threads, real = set(), code_generator.ast_to_ttir
def noting(*args, **kwargs):
    threads.add(threading.current_thread())
    return real(*args, **kwargs)
code_generator.ast_to_ttir = noting
tune((1, 2, 4, 8, 16))
print(threads == {threading.main_thread()}, warnings.filters)
"""
    *printed, last = app.run(body).stdout.splitlines()
    assert printed == ["front end"] * 5 + ["[1, 2, 4, 8, 16, 1]"]
    assert last.startswith("True") and last == app.stock(body, node("stock")).splitlines()[-1]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_launcher_that_needs_gcc_is_made_beside_the_front_ends(app):
    body = """
import threading
driver, beside = triton.runtime.driver.active, []
def noting(source, metadata, real=driver.launcher_cls):
    if threading.current_thread() is not threading.main_thread():
        beside.append((metadata.num_warps, metadata.global_scratch_size, len(launches)))
        triton.runtime.build.compile_module_from_src("#error only a launch may say so", "launcher")
    return real(source, metadata)
driver.launcher_cls = noting
tune()
print(beside if hasattr(triton.backends.nvidia.driver, "make_launcher") else beside or None)
"""
    result = app.run(body)
    assert result.stdout.splitlines()[-2:] in ([TUNED, "[(4, 0, 0)]"], [TUNED, "None"])
    assert not result.stderr


def test_configurations_may_be_pruned_to_an_iterator(project, app):
    if tuple(map(int, version("triton").split(".")[:2])) > (3, 6):
        pytest.skip("this Triton takes only a list")
    body = "tune(prune_configs_by={'early_config_prune': lambda all, *_, **__: iter(all[1:])})"
    assert app.run(body).stdout == app.stock(body, node("stock"))
