"""Whatever a program does that works without kcache works with it."""

import os
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cupy_programs import PRELUDE, python
from support import ENDLESS, KERNEL, children, finish, is_running, wait_until

HELPERS = f"""
import multiprocessing, signal, socket, threading, time

def new_kernel(number=None):
    '''Compiles a kernel, by default one that no store has, and checks its code.'''
    number = number or 0x10000000 + int.from_bytes(os.urandom(3))
    assert number.to_bytes(4, "little") in nvrtc("#define V %d" % number + {KERNEL!r})

def slow_kernel():
    each = 'extern "C" __global__ void k%d(float* p) {{ *p = sinf(*p) + %d; }}'
    nvrtc("".join(each % (n, n + os.getpid()) for n in range(80)))

def in_a_fork(function):
    if not (pid := os.fork()):
        signal.alarm(60)
        function()
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""
PROGRAMS = {
    "a default socket timeout": "socket.setdefaulttimeout(0.001); new_kernel(); slow_kernel()",
    "waiting for all children": """
new_kernel()
try:
    os.wait()
except ChildProcessError:
    new_kernel()
""",
    "ignoring its children": "signal.signal(signal.SIGCHLD, signal.SIG_IGN); new_kernel()",
    "closing every descriptor": """
new_kernel(0x12345678)
os.closerange(0, 1000)
mine = [open("mine", "a") for _ in range(20)]
new_kernel(), new_kernel(0x12345678)
assert all(os.fstat(file.fileno()).st_size == 0 for file in mine)
""",
    "a pipe that its reader waits on": """
reading, writing = os.pipe()
os.set_inheritable(writing, True)
new_kernel()
os.close(writing)
signal.alarm(20)
assert os.read(reading, 1) == b""
""",
    "forking while other threads compile": """
threads = [threading.Thread(target=lambda: [new_kernel() for _ in range(12)]) for _ in range(2)]
new_kernel()
[thread.start() for thread in threads]
while any(thread.is_alive() for thread in threads):
    in_a_fork(new_kernel)
""",
    "exceptions from its signal handler": """
raised, caught, armed = [], 0, []
def handler(*_):
    if armed and armed.pop():
        raised.append(1)
        raise [TimeoutError, ConnectionResetError, FileNotFoundError][len(raised) % 3]("mine")
new_kernel(0x12345678)
signal.signal(signal.SIGALRM, handler)
import gc; gc.disable()  # Python itself drops what a handler raises inside a finalizer
from cupy.cuda.compiler import _NVRTCProgram
for turn in range(300):
    program = _NVRTCProgram("__device__ int v = %d;" % (turn // 100), method="cubin")
    try:
        armed.append(True)
        signal.setitimer(signal.ITIMER_REAL, 0.00002 * (turn % 40 + 1))
        program.compile(("-arch=sm_90",))
        armed.clear()
    except OSError as error:
        caught += error.args == ("mine",)
assert caught == len(raised) > 20, (caught, len(raised))
signal.setitimer(signal.ITIMER_REAL, 0)
""",
    "closing the cache during a compile": """
import kcache
(cache := kcache.Cache()).install()
new_kernel()
threading.Timer(0.1, cache.close).start()
slow_kernel(), cache.close(), new_kernel()
""",
    "compiling while it logs": """
import logging
class Lazy:
    def __str__(self):
        return str(new_kernel())
signal.signal(signal.SIGTERM, lambda *_: None), signal.alarm(60)
logging.basicConfig(level=logging.DEBUG, stream=(said := io.StringIO()))
logging.info("%s", Lazy())
assert "compiling for sm_90" in said.getvalue()
""",
    "signalling its own process group": """
new_kernel()
signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
got = []
os.kill(os.getppid(), signal.SIGUSR1), os.kill(os.getpid(), signal.SIGUSR1), time.sleep(0.3)
assert got == [1]
""",
    "compiling as Python ends": "import atexit; atexit.register(new_kernel)",
    "a deleted working directory": """
os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
new_kernel()
""",
    "an embedded Python": "sys.executable = ''; new_kernel()",
    "a packaged app": "sys.frozen, sys.executable = True, '/bin/false'; new_kernel()",
}  # fmt: skip


def run(project, body, *flags, prelude="", **keywords):
    program = python(body, prelude + PRELUDE + HELPERS)
    return project.run("run", "-q", *flags, *program, **keywords)


@pytest.mark.parametrize("doing", PROGRAMS)
@pytest.mark.short
@pytest.mark.long
def test_a_program_is_served_and_sees_nothing(project, doing):
    result = run(project, PROGRAMS[doing], "--record=r.jsonl")
    assert "kcache" not in result.stderr and project.keys()
    assert not project.json("stats")["bypassed"]
    wait_until(lambda: not project.own_processes(), 10)


@pytest.mark.short
def test_gevent(project):
    pytest.importorskip("gevent")
    body = "gevent.joinall([gevent.spawn(new_kernel) for _ in range(4)], raise_error=True)\n"
    body += (
        "import kcache; assert kcache.Cache().build('int a;\\n', 'int b;\\n', arch='90')[1].stored"
    )
    run(project, body, prelude="import gevent.monkey; gevent.monkey.patch_all()\n")
    assert len(project.keys()) == 6


@pytest.mark.parametrize(
    "trouble",
    [
        "sys.executable, sys.base_exec_prefix = '', '/none'",
        "import resource; resource.setrlimit(resource.RLIMIT_NPROC, (1, 1)); os.getuid() or os.seteuid(54321)",  # noqa: E501
        "import kcache.model.entryfile as e; e.decode = None",
        "import kcache.util.packages as r; r.release_providing = None; __spec__, __file__ = os.__spec__, os.__file__",  # noqa: E501
    ],
    ids=["no Python", "a process limit", "a bug in kcache", "one in finding the caller's package"],
)
def test_a_failure_of_kcaches_own_costs_one_warning(project, trouble):
    compile_it = (
        "compiler._NVRTCProgram('int a%d;' % n).compile(('-arch=compute_90', '-default-device'))"
    )
    body = f"import tempfile; compiler._get_nvrtc_version()\n{trouble}\n"
    body += f"for n in range(3): assert b'.version' in {compile_it}[0]\nos._exit(0)"
    assert run(project, body).stderr.count("kcache: warning") == 1


def test_a_fork_after_a_remote_was_used(project):
    pytest.importorskip("obstore")

    class EmptyBucket(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<ListBucketResult></ListBucketResult>")

        def log_message(self, *_):
            pass

    asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyBucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "KCACHE_REMOTE": "s3://b/p",
            "AWS_ACCESS_KEY_ID": "a1",
            "AWS_SECRET_ACCESS_KEY": "b2",
        }
        env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
        body = "new_kernel(); in_a_fork(new_kernel); assert 'obstore' not in sys.modules"
        assert run(project, body, env=env).stderr == ""
        assert len([path for path in asked if "%2Fv2%2F" in path]) == 2
        server.shutdown()


def test_no_home_folder_and_no_passwd_entry(project, tmp_path, monkeypatch):
    project.write({"site/sitecustomize.py": "import pwd; pwd.getpwuid = {}.__getitem__"})
    project.with_header()
    for name in ("HOME", "KCACHE_DIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    env = {"PYTHONPATH": "site", "TMPDIR": tmp_path}
    own = tmp_path / f"kcache-{os.geteuid()}"
    assert project.json("warm", env=env)["store"] == str(own)
    own.chmod(0o777)  # now anyone could have put kernels there
    assert project.json("warm", "--check", env=env, status=1)["cached"] == 0


@pytest.mark.parametrize("victim", ["services", "hosts", "workers"])
@pytest.mark.long
def test_a_kill_at_any_moment_costs_the_program_nothing(project, tmp_path, victim):
    (tmp := tmp_path / "tmp").mkdir()
    body = "for turn in range(3):\n print(flush=True); input(); slow_kernel(); new_kernel()"
    program = python(body, PRELUDE + HELPERS.replace("os.getpid()", "time.time_ns() % 10**6"))
    process = project.start("run", *program, stdin=-1, env={"TMPDIR": tmp})
    for _ in range(3):
        process.stdout.readline()
        print(file=process.stdin, flush=True)
        os.kill(wait_until(getattr(project, victim))[0], signal.SIGKILL)
    assert finish(process).stderr == "" and len(project.keys()) == 6
    wait_until(lambda: not project.own_processes() and not os.listdir(tmp), 15)


@pytest.mark.parametrize("flag", ["--record=r.jsonl", "-q"])
def test_a_kill_of_run_leaves_no_orphan_and_no_folder(project, tmp_path, flag):
    project.write({"endless.cu": ENDLESS})
    (tmp := tmp_path / "tmp").mkdir()
    program = python("""raw_module('#include "endless.cu"', '-I.')""")
    process = project.start("run", flag, *program, env={"TMPDIR": tmp})
    wait_until(project.workers)
    below = children(process.pid)
    process.kill()
    finish(process, -9)
    wait_until(lambda: not (project.own_processes() or any(map(is_running, below))), 10)
    assert not os.listdir(tmp)


@pytest.mark.skipif(os.system("unshare -pf --mount-proc true 2>&-") != 0, reason="needs unshare")
def test_a_containers_first_process_does_not_adopt_the_service(project):
    in_container = ["unshare", "-pf", "--mount-proc", sys.executable, "-m", "kcache"]
    body = "signal.alarm(20)\n" + PROGRAMS["waiting for all children"]
    assert run(project, body, program=in_container).stderr == ""


def test_a_recording_that_cannot_be_written_fails_the_run_but_not_the_program(project):
    body = "os.unlink('r.jsonl'); os.mkdir('r.jsonl'); new_kernel(); os.rmdir('r.jsonl'); print(1)"
    result = run(project, body, "--record=r.jsonl", status=1)
    assert result.stdout == "1\n" and "could not be written" in result.stderr


def test_a_store_behind_a_link(project, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    project.store.mkdir()
    (project.store / "v2").symlink_to(tmp_path / "elsewhere")
    (project.store / "v2/uses").mkdir()
    for number in range(20):  # no process indexes logs here, so they must stop piling up
        (project.store / f"v2/uses/{number:032x}-{2**22 + number}").touch()
    assert run(project, "new_kernel(0x12345678); new_kernel(0x12345678)").stderr == ""
    assert len(project.keys()) == 1 and len(os.listdir(project.store / "v2/uses")) == 20


def test_a_hit_imports_nothing_that_only_a_miss_or_another_client_needs(project):
    body = "new_kernel(0x12345678); print(*sys.modules)"
    missed, hit = (set(run(project, body).stdout.split()) for _ in range(2))
    assert "kcache.ipc.client" in missed and "kcache.cache.lookup" in hit
    unneeded = (
        *("sqlite3", "kcache.ipc.client", "kcache.cache.explain", "kcache.inputs.recording"),
        *("kcache.clients.native", "kcache.clients.cupy.toolkit", "kcache.tools.nvrtc.legacy"),
        *("kcache.tools.nvcc", "kcache.util.processes"),
    )
    assert not hit.intersection(unneeded)
