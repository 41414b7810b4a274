"""Everything that loads or launches a kernel."""

import gc
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from freshness_cases import CASES, IS_A, IS_B, steps_of
from support import KERNEL, REPOSITORY, A, B, finish, gpus, pip_install, read_entry

import kcache
from kcache.clients.library import cupy_modules

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

SCALE = """
__constant__ float factors[4];
template <typename T, typename U>
__global__ void scale(T* x) { x[threadIdx.x] *= factors[threadIdx.x]; }
extern "C" __global__ void slow(int* x) { for (auto t = clock64(); clock64() - t < 2e8;); *x = 1; }
extern "C" __global__ void roomy(int* x) { extern __shared__ int s[]; s[15000] = 5; *x = s[15000]; }
"""
VARIED = """
import io, cupy as cp, cupyx.signal, cupyx.scipy.signal
from cupyx import jit
x = cp.arange(64, dtype=cp.float32)
print((x.astype(cp.float16) * 2).sum(dtype=cp.float32), cp.fuse(kernel_name="fused")(lambda a: (a * a + 1).sum())(x))
print(cupyx.scipy.signal.upfirdn(x[:5], x, 2, 3).sum(), cupyx.signal.convolve1d2o(x, x[:4].reshape(2, 2)).sum())
print(cp.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")(x))

@jit.rawkernel()
def twice(a):
    a[jit.threadIdx.x] *= 2
twice((1,), (64,), (x,))

z = cp.ones(1, cp.complex64)
code = '#include <cuComplex.h>\\nextern "C" __global__ void k(cuFloatComplex* z) { *z = cuCaddf(*z, *z); }'
cp.RawKernel(code, "k", translate_cucomplex=True)((1,), (1,), (z,))
code = '''#include <cooperative_groups.h>
extern "C" __global__ void k(float* x) { x[blockIdx.x] = 1; cooperative_groups::this_grid().sync(); x[9] = x[0] + x[1]; }'''
cp.RawKernel(code, "k", enable_cooperative_groups=True)((2,), (1,), (x,))
module = cp.RawModule(code="template <class T> __global__ void k(T* x) { int u; x[5] = 7; }", name_expressions=["k<float>"])
module.compile(log_stream=(log := io.StringIO()))
module.get_function("k<float>")((1,), (1,), (x,))
print(x.sum(), z, "never referenced" in log.getvalue())
"""  # noqa: E501

# A 64x16 tile of ones times a 16x8 tile of twos, on the tensor cores: 32 everywhere.
WGMMA = r"""
import cupy, numpy
code = r'''
extern "C" __global__ void product(float* out) {
  __shared__ __align__(128) unsigned short a[64 * 16], b[16 * 8];
  for (int i = threadIdx.x; i < 64 * 16; i += 128) a[i] = 0x3C00;
  b[threadIdx.x] = 0x4000;
  asm volatile("fence.proxy.async;");
  __syncthreads();
  auto describe = [](void* tile) {
    return (__cvta_generic_to_shared(tile) & 0x3FFFF) >> 4 | 8ull << 16 | 16ull << 32;
  };
  float d[4] = {};
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(describe(a)), "l"(describe(b)));
  for (int i = 0; i < 4; i++) out[4 * threadIdx.x + i] = d[i];
}'''
out = cupy.zeros(512, "float32")
cupy.RawKernel(code, "product", ("-arch=sm_90a",))((1,), (128,), (out,))
print(numpy.unique(out.get()))
"""


@pytest.fixture
def cache(project):
    with kcache.Cache() as cache:
        yield cache


def stored_value(module, **launch):
    out = cupy.zeros(1, "int32")
    module.get_function("k")((1,), (1,), (out,), **launch)
    return int(out.get()[0])


def test_the_warmed_examples_agree_with_numpy(project):
    project.run("warm", REPOSITORY / "examples", "--arch=native")
    project.run("run", "--frozen", "--", sys.executable, REPOSITORY / "examples/app.py")
    assert project.json("stats")["hits"] == 3


def test_a_program_prints_the_same_and_replays_frozen(project, tmp_path):
    project.write({"app.py": VARIED})
    stock = project.start("app.py", program=[sys.executable])
    recorded = project.run("run", "--record=r.jsonl", "--", sys.executable, "app.py")
    assert recorded.stdout == finish(stock).stdout
    shutil.rmtree(project.store)
    arch = f"--arch={gpus()[0].capability}"
    project.run(
        "warm", project.root / "r.jsonl", arch, env={"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path
    )
    assert project.run("run", "--frozen", "--", sys.executable, "app.py").stdout == recorded.stdout
    verified = project.json("verify", "--load", "--rebuild")
    assert verified["checked"] == verified["loaded"] == verified["rebuilt"] > 8


@pytest.mark.parametrize("name", ["nested", "sibling", "has_include", "reverted", "pre-included"])
def test_freshness_through_raw_kernel(project, name):
    options = ("-Isrc", *CASES[name].options.split())
    body = "import cupy; out = cupy.empty(1, 'int32'); code = open('src/k.cu').read();"
    body += f"cupy.RawKernel(code, 'k', {options})((1,), (1,), (out,)); print(out.get()[0])"
    for value, is_cached in steps_of(CASES[name], project.root):
        flags = ["--frozen"] * is_cached
        assert int(project.run("run", *flags, "--", sys.executable, "-c", body).stdout) == value


def test_load_follows_edits_from_memory_and_then_the_store(project, cache):
    project.with_header(A)
    first = cache.load("k.cu")
    assert stored_value(first) == stored_value(cache.load(project.root / "k.cu")) == A
    project.write({"v.h": IS_B})
    assert (stored_value(cache.load("k.cu")), stored_value(first)) == (B, A)
    project.write({"k.cu": IS_A + KERNEL})
    assert stored_value(cache.load("k.cu")) == A
    shutil.rmtree(project.store)
    assert stored_value(cache.load("k.cu")) == A and not project.keys()


def test_strings_headers_in_memory_and_ptx(project, cache):
    assert stored_value(cache.load('#include "c.h"' + KERNEL, headers={"c.h": IS_B})) == B
    assert stored_value(cache.load(KERNEL, defines={"V": A})) == A
    project.write({"k.ptx": project.build(IS_B + KERNEL, "compute_75").binary})
    assert stored_value(cache.load("k.ptx")) == B
    assert stored_value(cache.load((project.root / "k.ptx").read_text())) == B
    with pytest.raises(kcache.LoadError):
        cache.load(".version 1.0\nnonsense").get_function("k")


def test_threads_and_futures_share_one_compile_and_one_link(project, cache, monkeypatch):
    links, real = [], cupy_modules.load_module
    monkeypatch.setattr(cupy_modules, "load_module", lambda *a: links.append(1) or real(*a))
    futures = [cache.submit(IS_A + KERNEL) for _ in range(8)]
    modules = [future.result() for future in futures]
    assert not links
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(stored_value, modules)) == {A}
    cache.close()
    assert len(links) == project.json("stats")["misses"] == 1
    assert isinstance(cache.submit("wrong;").exception(), kcache.CompileError)


def test_functions_and_globals(cache):
    module = cache.load(SCALE, name_expressions=["scale<float, int>"])
    module.get_global("factors", "float32", 4)[:] = cupy.asarray([1, 2, 3, 4])
    x = cupy.ones(4, "float32")
    again = cache.load(SCALE, name_expressions=["scale<float, int>"])
    for spelling in ("scale<float, int>", "scale<float,int>"):
        again.get_function(spelling)((1,), (4,), (x,), stream=cupy.cuda.Stream.null)
    assert x.tolist() == [1, 4, 9, 16]

    roomy, out = module.get_function("roomy"), cupy.zeros(1, "int32")
    roomy.max_dynamic_shared_size_bytes = 64_000
    roomy(grid=(1,), block=(1,), args=(out,), shared_mem=64_000)
    assert out.item() == 5 and roomy.num_regs == roomy.attributes["num_regs"] > 0

    with pytest.raises(kcache.LoadError, match="16 bytes on the device, not the 32"):
        module.get_global("factors", "float64", (2, 2))
    with pytest.raises(kcache.KernelNotFoundError, match="it has factors"):
        module.get_global("factor")
    with pytest.raises(kcache.KernelNotFoundError) as raised:
        module.get_function("scale")
    assert raised.value.available == ("roomy", "scale<float, int>", "slow")


def test_close_unloads_with_the_last_handle(cache):
    with cache.load(SCALE) as one:
        function, other = one.get_function("slow"), cache.load(SCALE)
        one.get_global("factors")[:] = 1
    one.close()
    with pytest.raises(kcache.LoadError, match="closed"):
        function((1,), (1,), (0,))
    assert other.get_global("factors").get().all()
    (closer := threading.Thread(target=other.close)).start()  # a thread with no CUDA context yet
    closer.join()
    assert other.closed and not cache.load(SCALE).get_global("factors").get().any()


def test_close_can_be_retried(cache, monkeypatch):
    def refuse(_):
        raise RuntimeError("the context is lost")

    module = cache.load(IS_A + KERNEL)
    module.get_function("k")
    with monkeypatch.context() as patch, pytest.raises(kcache.LoadError, match="context is lost"):
        patch.setattr(cupy.cuda.runtime, "setDevice", refuse)
        module.close()
    assert stored_value(module) == A
    module.close()
    assert module.closed


def test_detach_and_wrap(cache):
    raw = cache.load(IS_A + KERNEL).detach()
    gc.collect()
    assert stored_value(raw) == stored_value(kcache.Module.wrap(raw)) == A
    theirs = cupy.RawModule(code=IS_B + KERNEL)
    with kcache.Module.wrap(theirs) as wrapped:
        assert stored_value(wrapped) == B
    assert stored_value(theirs) == B


def test_a_frozen_load_and_a_missing_device(project, cache):
    with pytest.raises(kcache.FrozenMissError, match="k for sm_"):
        kcache.Cache(frozen=True).load(IS_A + KERNEL)
    with pytest.raises(kcache.LoadError, match="device 99"):
        cache.load(IS_A + KERNEL, device=99)


def test_a_lease_waits_for_its_stream_and_returns_it(cache):
    slow, out = cache.load(SCALE).get_function("slow"), cupy.zeros(1, "int32")
    with pytest.raises(ZeroDivisionError), kcache.lease(0, limit=1) as first:
        assert cupy.cuda.get_current_stream() == first.stream
        slow((1,), (1,), (out,))
        assert not first.stream.done
        raise ZeroDivisionError
    assert first.stream.done and cupy.cuda.get_current_stream() != first.stream
    with kcache.lease(cupy.cuda.Device(0), limit=2) as second, kcache.lease(0) as third:
        assert second.stream is first.stream is not third.stream


def test_a_module_belongs_to_its_device(cache):
    if len(gpus()) < 2:
        pytest.skip("needs two GPUs")
    module = cache.load(IS_A + KERNEL, device=0)
    with cupy.cuda.Device(1):
        foreign = cupy.cuda.Stream()
        assert stored_value(cache.load(IS_A + KERNEL)) == A
        with pytest.raises(kcache.LoadError, match="belongs to device 0"):
            stored_value(module)
    with pytest.raises(kcache.LoadError, match="stream"):
        stored_value(module, stream=foreign)


def test_the_examples_in_the_docs(project):
    shutil.copytree(REPOSITORY / "examples", "examples")
    pages = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
    blocks = [
        b for page in pages for b in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    ]
    assert len(blocks) >= 4
    for block in blocks:
        project.run("-c", block, program=[sys.executable])


def test_a_wgmma_kernel_runs_and_replays_frozen(project):
    if gpus()[0].capability != 90:
        pytest.skip("needs a Hopper GPU")
    project.write({"app.py": WGMMA})
    program = ("--", sys.executable, "app.py")
    assert project.run("run", "--record=r.jsonl", *program).stdout == "[32.]\n"
    project.run("warm", "r.jsonl", "--arch=90", "--cache-dir=new", env={"CUDA_VISIBLE_DEVICES": ""})
    assert project.run("run", "--frozen", "--cache-dir=new", *program).stdout == "[32.]\n"


@pytest.mark.parametrize("call", ["load(%r)", "submit(%r).result()"])
def test_an_entry_notes_the_version_of_the_package_that_asked_for_it(project, tmp_path, call):
    code = f"import kcache\nkcache.Cache().{call % (IS_A + KERNEL)}"
    pip_install(tmp_path / "site", "asker", "1.5", {"asker/__init__.py": code})
    body = f"import sys; sys.path.append({str(tmp_path / 'site')!r}); import asker"
    project.run("-c", body, program=[sys.executable])
    (entry,) = map(read_entry, project.entry_files())
    assert [(each.name, each.version) for each in entry.built.context.versions] == [
        ("asker", "1.5")
    ]
