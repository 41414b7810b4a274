"""The compile service: who shares it, its protocol, its queue and its end."""

import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from cupy_programs import python
from freshness_cases import IS_A
from services import service_in_this_process
from support import ENDLESS, KERNEL, A, children, finish, jobs_of, profile_of, value_in, wait_until

import kcache
from kcache.ipc import address, connection, protocol, run_state
from kcache.ipc.messages import CompileOptions, Priority
from kcache.service.pool import Pool
from kcache.service.slots import Slots
from kcache.util.errors import Cancelled

NEVER = lambda: None  # noqa: E731


@pytest.fixture
def running(project):
    """The address of a service that has a client."""
    with kcache.Cache() as cache:
        cache.build("int a;\n", arch="90")
        yield "\0" + address.of(run_state.launcher(), str(project.store))


def exchange(name, data):
    """Send the bytes to the service, and return everything that it replies."""
    said = b""
    with socket.socket(socket.AF_UNIX) as channel, suppress(ConnectionError):
        channel.connect(name)
        channel.sendall(data)
        if b'"get"' not in data:  # the shutdown would cancel a get
            channel.shutdown(socket.SHUT_WR)
        while more := channel.recv(1 << 16):
            said += more
    return said


def message(head, version=4):
    data = json.dumps(head).encode()
    return struct.pack("<2sHII", b"KC", version, len(data), 0) + data


def test_a_client_needs_only_what_the_docs_say(project, running):
    request = {"source": IS_A + KERNEL, "options": [], "arch": "sm_90", "emit": "cubin"}
    request |= {"name_expressions": [], "headers": [], "paths": []}
    job = [request, [], "k", profile_of().compiler]
    head = {"type": "get", "pid": os.getpid(), "token": "t", "job": job}
    said = exchange(running, message(head | {"options": [str(project.store)]}))
    while True:
        _, _, head_size, payload_size = struct.unpack_from("<2sHII", said)
        reply, said = json.loads(said[12 : 12 + head_size]), said[12 + head_size :]
        if not reply.keys() & {"log", "busy"}:
            break
    assert (reply["origin"], len(said)) == ("compiler", payload_size) and value_in(said) == A
    exchange(running, message(head | {"type": "leave"}))


def test_another_version_and_any_garbage_leave_it_serving(project, running):
    (before,), rng = project.services(), random.Random(10)
    assert b"version 4" in exchange(running, message({}, version=1))
    whole = message({"type": "prepare", "pid": 2**22 + 1, "token": "t", "compiler": ["x"]})
    for _ in range(200):
        at = rng.randrange(len(whole))
        data = rng.choice([whole[:at], whole[:at] + rng.randbytes(1) + whole[at + 1 :]])
        assert exchange(running, data)[:2] in (b"KC", b"")
    assert project.build(IS_A + KERNEL).status == "built" and project.services() == [before]


def test_messages_survive_any_content():
    rng = random.Random(11)
    one, other = socket.socketpair()
    with one, other:
        for _ in range(200):
            head = {"text": "".join(rng.choices('a"\\\0\né\udc80', k=rng.randrange(9)))}
            protocol.send(one, head, payload := rng.randbytes(rng.randrange(3) * 999))
            assert protocol.receive(other) == (head, payload)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_it_answers_its_own_user_only(running):
    def as_another_user():
        os.seteuid(54321)
        try:
            return exchange(running, message({}))
        finally:
            os.seteuid(0)

    assert exchange(running, message({})) and not as_another_user()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_users_socket_under_its_name_gets_nothing(project):
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind("\0" + address.of(run_state.launcher(), str(project.store)))
        os.seteuid(54321)
        try:
            stranger.listen()
        finally:
            os.seteuid(0)
        assert project.build(IS_A + KERNEL).status == "built"
        with stranger.accept()[0] as channel:
            assert channel.recv(1) == b""


def test_the_ranks_of_a_job_share_one_service_which_is_no_child_of_theirs(project):
    body = "[nvrtc('int a%d;' % n) for n in (*range(5), os.getpid())]; print(flush=True); input()"
    ranks = [project.start("run", *python(body), stdin=subprocess.PIPE) for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 3
    assert len(project.services()) == len(project.hosts()) == 1
    assert not any(children(rank.pid) for rank in ranks)
    for rank in ranks:
        assert project.services()
        rank.stdin.write("\n")
        finish(rank)
    wait_until(lambda: not project.own_processes(), 5)
    stats = project.json("stats")
    assert (stats["misses"], stats["hits"]) == (8, 10)


@pytest.mark.long
def test_a_hit_starts_no_process(project):
    body = f"nvrtc({IS_A + KERNEL!r})"
    project.run("run", *python(body))
    spy = "sys.addaudithook(lambda e, _: re.search('spawn|fork|socket|Popen', e) and print(e))"
    assert project.run("run", *python(f"{spy}\n{body}")).stdout == ""
    assert "spawn" in project.run("run", *python(f"{spy}\nnvrtc('int a;')")).stdout


def test_idle_workers_go_and_then_their_host(project):
    (job,) = jobs_of(kcache.Kernel(IS_A + KERNEL))
    with closing(Pool(job.compiler)) as pool:
        pool.compile(job, CompileOptions(""), NEVER)
        pool.stop_idle(60)
        assert len(project.workers()) == 1
        time.sleep(0.5)
        pool.features(NEVER)
        pool.stop_idle(0.4)
        assert project.hosts() and not project.workers()
        pool.stop_idle(0)
        assert (
            not project.hosts()
            and value_in(pool.compile(job, CompileOptions(""), NEVER).binary) == A
        )


@pytest.mark.long
def test_a_stopped_service_is_left_for_another(project, running, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 3)
    (stopped,) = project.services()
    os.kill(stopped, signal.SIGSTOP)
    try:
        with kcache.Cache() as cache:
            with pytest.raises(kcache.KcacheError, match="stopped answering"):
                cache.build(IS_A + KERNEL, arch="90")
            assert cache.build(IS_A + KERNEL, arch="90")[0].status == "built"
    finally:
        os.kill(stopped, signal.SIGCONT)


def test_a_program_goes_before_a_batch_and_a_cancelled_wait_leaves_no_gap():
    slots, served = Slots(1), []

    def wait(name, priority):
        def check():
            waiting.add(name)
            if name == "cancelled":
                raise Cancelled

        with suppress(Cancelled), slots.take(priority, check):
            served.append(name)

    waiting = set()
    arrivals = [("batch 1", 1), ("cancelled", 0), ("batch 2", 1), ("program", 0)]
    with ThreadPoolExecutor(4) as threads, slots.take(Priority.BATCH, NEVER):
        for name, priority in arrivals:
            threads.submit(wait, name, Priority(priority))
            wait_until(lambda name=name: name in waiting)
    assert served == ["program", "batch 1", "batch 2"]


def test_no_lock_is_held_while_waiting_for_a_worker_and_a_cancel_frees_one(project):
    project.write({"endless.cu": ENDLESS})
    endless, quick = jobs_of(kcache.Kernel("endless.cu"), kcache.Kernel(IS_A + KERNEL))
    options = CompileOptions(str(project.store))
    is_cancelled, is_queued = threading.Event(), threading.Event()

    def until_cancelled():
        if is_cancelled.is_set():
            raise Cancelled

    with service_in_this_process() as get, ThreadPoolExecutor(2) as threads:
        first = threads.submit(get, endless, options, until_cancelled)
        wait_until(project.workers)
        second = threads.submit(get, quick, options, is_queued.set)
        is_queued.wait()
        locks = os.listdir(project.store / "v1/locks")
        is_cancelled.set()
        assert locks == [endless.request.digest] and second.result()["origin"] == "compiler"
        assert isinstance(first.exception(), Cancelled)


def test_separate_services_compile_a_kernel_once(project):
    project.with_matrix(6)
    warms = [project.start("warm", "--json", env={run_state.LAUNCHER: n}) for n in range(4)]
    assert sum(json.loads(finish(warm).stdout)["built"] for warm in warms) == 6


def test_a_rank_on_one_core_does_not_confine_the_others(project, running):
    cpus = sorted(os.sched_getaffinity(0))
    script = f"import os, kcache; os.sched_setaffinity(0, {cpus[:1]}); c = kcache.Cache('s');"
    script += f"c.build('int a;\\n', arch='90'); os.sched_setaffinity(0, {cpus[-1:]});"
    script += "c.build('int b;\\n', arch='90'); print(flush=True); input()"
    before = set(project.workers())
    process = project.start("-c", script, program=[sys.executable], stdin=subprocess.PIPE)
    process.stdout.readline()
    (worker,) = set(project.workers()) - before
    assert os.sched_getaffinity(worker) == {cpus[0], cpus[-1]}
    process.stdin.write("\n")
    finish(process)
    assert len(list(Path("s").glob("v2/entries/*/*/*"))) == 2
