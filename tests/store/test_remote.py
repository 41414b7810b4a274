import importlib.util
import os
import signal
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import servers
from support import B, altered, counts, finish, read_entry, wait_until

import kcache
from kcache.ipc import spawn
from kcache.store.files import Store

pytestmark = pytest.mark.xdist_group("s3")
ELSEWHERE = "--cache-dir=other"


@pytest.fixture(scope="module", autouse=True)
def obstore():
    servers.need(importlib.util.find_spec("obstore"), "the remote extra")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with closing(servers.SeaweedFS(tmp_path_factory.mktemp("weed"))) as server:
        yield server


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    """Settings for a prefix of this test's own."""
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("KCACHE_REMOTE", f"s3://kernels/{tmp_path.name}")
    return server


def objects(server):
    prefix = os.environ["KCACHE_REMOTE"].rpartition("/")[2]
    return [item["path"] for item in server.client().list(prefix).collect()]


def multiply(project, count, padding=b""):
    """Many more entries, made from the one that was compiled."""
    entry = read_entry(project.entry_files()[0])
    for number in range(count):
        request = replace(entry.inputs.request, options=(f"-DN={number}",))
        inputs = entry.inputs._replace(request=request)
        copy = altered(entry, entry.binary + padding, inputs, request_digest=request.digest)
        Store(str(project.store)).publish(copy)


@pytest.mark.parametrize("kind", ["s3", "file"])
@pytest.mark.short
@pytest.mark.long
def test_push_then_fetch_through_the_freshness_check(project, request, monkeypatch, tmp_path, kind):
    if kind == "s3":
        request.getfixturevalue("s3")
    else:
        monkeypatch.setenv("KCACHE_REMOTE", f"file://{tmp_path}/shared folder")
    project.with_header()
    project.run("warm")
    assert counts(project.json("warm", "--cache-dir=early")) == (1, 0, 0)  # only push uploads
    assert [project.json("push")["pushed"] for _ in range(2)] == [1, 0]
    assert project.json("warm", ELSEWHERE)["kernels"][0]["origin"] == "remote"
    assert project.json("warm", ELSEWHERE)["kernels"][0]["origin"] == "store"
    project.with_header(B)
    assert counts(project.json("warm", "--cache-dir=third")) == (1, 0, 0)


def test_many_fetches_start_one_service(project, monkeypatch, tmp_path):
    (tmp_path / "remote").mkdir()
    starts, start = [], spawn.start
    monkeypatch.setattr(spawn, "start", lambda *given: starts.append(given) or start(*given))
    with kcache.Cache(remote=f"file://{tmp_path}/remote") as cache:
        outcomes = cache.build(*(f"int v{number};\n" for number in range(16)), arch="compute_90")
    assert {outcome.status for outcome in outcomes} == {"built"} and len(starts) == 1


@pytest.mark.long
def test_listings_of_over_a_thousand_objects(project, s3):
    project.with_header()
    project.run("warm")
    multiply(project, 1100)
    assert project.json("push")["pushed"] == len(objects(s3)) == 1101
    assert project.json("push") == {"pushed": 0, "present": 1101, "pushed_bytes": 0, "damaged": 0}


@pytest.mark.parametrize("fault", ["corrupt", "swapped"])
@pytest.mark.long
def test_a_wrong_object_is_never_used(project, s3, fault):
    project.with_matrix(2)
    project.run("warm")
    project.run("push")
    paths = objects(s3)
    contents = [bytes(s3.client().get(path).bytes()) for path in paths]
    for path, own, other in zip(paths, contents, contents[::-1], strict=True):
        s3.client().put(path, other if fault == "swapped" else own[:-1] + b"!")
    result = project.run("warm", ELSEWHERE)
    assert "2 built" in result.stdout and result.stderr.count("warning") == 1


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
@pytest.mark.short
@pytest.mark.long
def test_wrong_credentials_warn_once_and_are_never_shown(project, s3, variable):
    project.with_matrix(3)
    env = {variable: "wrong-credential", "KCACHE_LOG": "debug"}
    results = [
        project.run("warm", env=env),
        *(project.run(c, env=env, status=1) for c in ("push", "doctor")),
    ]
    assert "3 built" in results[0].stdout and results[0].stderr.count("warning") == 1
    written = "".join(result.stdout + result.stderr for result in results).encode()
    written += b"".join(path.read_bytes() for path in project.store.rglob("*") if path.is_file())
    assert not any(
        secret in written for secret in (b"wrong-credential", b"test-secret", b"test-key")
    )


@pytest.mark.long
def test_a_server_that_stops_answering_costs_one_warning(project, s3):
    project.with_matrix(40)
    s3.process.send_signal(signal.SIGSTOP)
    try:
        result = project.run("warm", env={"KCACHE_REMOTE_TIMEOUT": "1"})
        project.run("push", env={"KCACHE_REMOTE_TIMEOUT": "1"}, status=1)
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert "40 built" in result.stdout and result.stderr.count("warning") == 1


@pytest.mark.long
def test_a_large_entry_over_a_slow_link_does_not_turn_the_remote_off(project, s3):
    project.write({"k.cu": "__device__ char table[6 << 20] = {V};"})
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "90"\nmatrix.V = [1, 2]'})
    project.run("warm", "--pin=v1")
    with closing(servers.Relay(s3.port, servers.throttle(3e6))) as relay:
        env = {"AWS_ENDPOINT_URL": relay.url, "KCACHE_REMOTE_TIMEOUT": 1}
        pushes = [project.json("push", *flags, env=env) for flags in (["--pin=v1"], [])]
        assert [each["pushed"] for each in pushes] == [2, 0]
        fetched = project.run("warm", ELSEWHERE, env=env)
        assert "2 came from the remote" in fetched.stdout and not fetched.stderr
    with closing(servers.Relay(s3.port, servers.throttle(1e6))) as relay:
        env = {"AWS_ENDPOINT_URL": relay.url, "KCACHE_REMOTE_TIMEOUT": 1}
        assert project.json("pull", "v1", "--cache-dir=node", env=env)["pulled"] == 2


@pytest.mark.long
def test_a_download_that_only_trickles_is_given_up(project, s3):
    project.write({"k.cu": "__device__ char table[1 << 20] = {1};"})
    project.run("build", "k.cu", "--arch=90")
    project.run("push")
    with closing(servers.Relay(s3.port, servers.throttle(3000), chunk=500)) as relay:
        env = {"AWS_ENDPOINT_URL": relay.url, "KCACHE_REMOTE_TIMEOUT": 2}
        result = project.run("build", "k.cu", "--arch=90", ELSEWHERE, env=env)
    assert "1 built" in result.stdout and "too slow" in result.stderr


@pytest.mark.long
def test_a_server_without_conditional_writes_loses_no_build(project, s3):
    def refuse(data):
        if b"if-none-match" in data.lower():
            return b"HTTP/1.1 501 Not Implemented\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        return None

    project.with_header()
    with closing(servers.Relay(s3.port, refuse)) as relay:
        for name in ("v1", "v2"):  # two builds of one key
            project.run("warm", f"--pin={name}", f"--cache-dir={name}", env={"KCACHE_REMOTE": ""})
            project.run(
                "push", f"--pin={name}", f"--cache-dir={name}", env={"AWS_ENDPOINT_URL": relay.url}
            )
    assert [project.json("pull", name)["pulled"] for name in ("v1", "v2")] == [1, 1]


@pytest.mark.parametrize("direction", ["push", "fetch"])
@pytest.mark.long
def test_the_server_is_killed_in_mid_transfer(project, tmp_path, direction):
    project.write({"k.cu": "__device__ int big[50000] = {1}; __global__ void k() { big[0]++; }"})
    build = ("build", "k.cu", "--arch=90")
    project.run(*build)
    (folder := tmp_path / "weed").mkdir()
    with closing(servers.SeaweedFS(folder)) as server, ExitStack() as stack:
        env = server.environment | {"KCACHE_REMOTE": "s3://kernels", "KCACHE_REMOTE_TIMEOUT": 5}
        if direction == "fetch":
            project.run("push", env=env)
        sizes = []

        def kill_midway(data):
            sizes.append(len(data))
            if sum(sizes) > 50_000:
                server.close()
                return b""
            return None

        relay = stack.enter_context(closing(servers.Relay(server.port, kill_midway, chunk=4096)))
        env["AWS_ENDPOINT_URL"] = relay.url
        if direction == "push":
            assert "can't use the remote" in project.run("push", env=env, status=1).stderr
        else:
            result = finish(project.start(*build, ELSEWHERE, env=env))
            assert "1 built" in result.stdout and result.stderr.count("warning") == 1
            project.run("verify", ELSEWHERE)
        wait_until(lambda: server.process.poll() is not None, 1)
