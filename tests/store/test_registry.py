"""Releases in a real container registry. skopeo is the other tool that reads and writes images."""

import base64
import gzip
import hashlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import servers
from cupy_programs import python
from support import KERNEL, A, B, make_key, unwrapped, value_in

from kcache.util.errors import DamagedError

NODE = "--cache-dir=node"


@pytest.fixture(autouse=True)
def without_logins(project, monkeypatch):
    pytest.importorskip("oras")
    servers.need(shutil.which("skopeo"), "skopeo")
    monkeypatch.setenv("DOCKER_CONFIG", str(project.root / "docker"))


@pytest.fixture
def registry(tmp_path, monkeypatch):
    with closing(servers.Registry(tmp_path / "registry")) as running:
        monkeypatch.setenv("KCACHE_REMOTE", f"oci://{running.host}/team/kernels")
        yield running


def at(registry, tag):
    return f"docker://{registry.host}/team/kernels:{tag}"


def copy(source, target, *flags):
    flags += ("--src-tls-verify=false", "--dest-tls-verify=false", "--quiet")
    subprocess.run(["skopeo", "--insecure-policy", "copy", *flags, source, target], check=True)


def fetched(registry, tag):
    """Have skopeo copy an image into a folder, and return that and the manifest."""
    copy(at(registry, tag), f"dir:image-{tag}")
    return Path(f"image-{tag}"), json.loads(Path(f"image-{tag}/manifest.json").read_text())


def repacked(registry, tag, number, change, new_tag=None):
    """Push a well-formed image in which `change` has altered the files of one layer."""
    folder, manifest = fetched(registry, tag)
    with tarfile.open(folder / manifest["layers"][number]["digest"][7:]) as old:
        files = {each.name: old.extractfile(each).read() for each in old if each.isfile()}
    with tarfile.open(
        fileobj=(packed := io.BytesIO()), mode="w:gz", format=tarfile.USTAR_FORMAT
    ) as new:
        for name, data in change(files).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            new.addfile(member, io.BytesIO(data))
    digest = hashlib.sha256(packed.getvalue()).hexdigest()
    (folder / digest).write_bytes(packed.getvalue())
    manifest["layers"][number] |= {"digest": f"sha256:{digest}", "size": packed.tell()}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    copy(f"dir:{folder}", at(registry, new_tag or tag))


def push(project, name, value=A, *flags, **keywords):
    project.with_header(value)
    project.run("warm", f"--pin={name}")
    return project.json("push", f"--pin={name}", *flags, **keywords)


def files_in(store):
    return [path for path in Path(store).rglob("*") if path.is_file() and path.suffix != ".TAG"]


@pytest.mark.short
def test_the_journey_of_a_fleet(project, registry, monkeypatch):
    make_key("ci")
    apps = {
        name: python(f"print(nvrtc({f'#define V {value}' + KERNEL!r}).hex())")
        for name, value in (("v9", A), ("v10", B))
    }
    for name, app in apps.items():
        project.run("run", f"--record={name}.jsonl", *app)
        project.run("warm", f"{name}.jsonl", "--arch=90", "--strict", f"--pin={name}")
        pushed = project.json("push", f"--pin={name}", "--sign=ci.pem")
    again = project.run("push", "--pin=v10", "--sign=ci.pem").stdout
    assert "Pushed 0 entries" in again and f"/team/kernels@{pushed['digest']}" in again

    monkeypatch.setenv("KCACHE_TRUSTED_KEYS", "ci.pub")
    listed = project.json("list", "--remote", NODE)["releases"]
    assert [(x["name"], x["entries"], x["trusted"]) for x in listed] == [
        ("v9", 1, True),
        ("v10", 1, True),
    ]
    assert listed[1]["bytes"] == project.json("list", "--pin=v10")["entries"][0]["size"]
    (changed,) = project.json("diff", "v9", "v10", NODE)["changed"]
    assert f"+#define V {B}" in changed["changes"][0]["diff"] and not files_in("node")

    folder, manifest = fetched(registry, "v10")
    assert (
        pushed["digest"][7:] == hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest()
    )
    layers = [folder / layer["digest"][7:] for layer in manifest["layers"]]
    tars = [hashlib.sha256(gzip.decompress(each.read_bytes())).hexdigest() for each in layers]
    config = json.loads((folder / manifest["config"]["digest"][7:]).read_text())
    assert config["rootfs"]["diff_ids"] == [f"sha256:{each}" for each in tars]
    os.mkdir("mounted")
    for layer in layers:
        subprocess.run(["tar", "-xzf", layer, "-C", "mounted"], check=True)
    pod = {"KCACHE_LAYERS": "mounted", "KCACHE_DIR": "pod"}
    checked = ("run", "--audit", "--strict", "--pin=v10", "--report=start.json")
    stock = project.run(*apps["v10"][2:], program=[sys.executable]).stdout
    mounted = project.run(*checked, *apps["v10"], env=pod).stdout
    assert value_in(bytes.fromhex(mounted)) == value_in(bytes.fromhex(stock))
    assert json.loads(Path("start.json").read_text())["hits_by_origin"] == {"layer": 1}

    for name in ("v9", "v10", "v9"):  # the last is a rollback
        project.run("pull", name, NODE)
    assert project.json("prune", "--keep-pins=1", "--max-size=0", NODE)["unpinned"] == ["v10"]
    served = project.run("run", "--audit", "--strict", NODE, *apps["v9"])
    assert value_in(bytes.fromhex(served.stdout)) == A and "registry" not in served.stderr
    project.run("warm", "v10.jsonl", "--arch=90", "--check", NODE, status=1)


def test_logins_are_dockers(project, tmp_path, monkeypatch):
    with closing(servers.Registry(tmp_path / "registry", has_password=True)) as registry:
        monkeypatch.setenv("KCACHE_REMOTE", f"oci://{registry.host}/kernels")
        assert f"`docker login {registry.host}`" in push(project, "v1", status=1)["error"]

        def log_in(password):
            auth = base64.b64encode(f"ci:{password}".encode()).decode()
            project.write(
                {"docker/config.json": json.dumps({"auths": {registry.host: {"auth": auth}}})}
            )
            return auth

        wrong = log_in("hush")
        said = project.run("pull", "v1", NODE, status=1).stderr
        assert "refuses this login" in said and wrong not in said and "hush" not in said
        log_in(registry.PASSWORD)
        project.write({"netrc": "default login anonymous password none"})
        assert push(project, "v1", env={"NETRC": "netrc"})["pushed"] == 1

        answer = json.dumps({"Username": "ci", "Secret": registry.PASSWORD})
        project.write({"bin/docker-credential-vault": f"#!/bin/sh\necho '{answer}'"})
        os.chmod("bin/docker-credential-vault", 0o755)
        project.write({"docker/config.json": '\ufeff{"credsStore": "vault"}'})
        with_helper = {"PATH": f"{project.root}/bin:{os.environ['PATH']}"}
        assert project.json("pull", "v1", NODE, env=with_helper)["pulled"] == 1
        assert "docker-credential-vault" in project.run("list", "--remote", status=1).stderr
        project.write({"bin/docker-credential-vault": "#!/bin/sh\nexec sleep 60"})
        impatient = with_helper | {"KCACHE_REMOTE_TIMEOUT": "0.3"}
        assert "does not answer" in project.run("list", "--remote", env=impatient, status=1).stderr
        project.write({"docker/config.json": "{"})
        assert "config.json" in project.run("list", "--remote", status=1).stderr


@pytest.mark.long
def test_a_token_is_fetched_with_the_login_and_never_over_plain_http(project, registry):
    push(project, "v1")
    logins = []

    class Tokens(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"token": "granted"}')

    def challenge(data):
        if data.startswith(b"GET") and b"Bearer granted" not in data:
            header = f'WWW-Authenticate: Bearer realm="{realm}",service="tests"'
            return f"HTTP/1.0 401 No\r\n{header}\r\nContent-Length: 0\r\n\r\n".encode()
        return None

    with (
        HTTPServer(("127.0.0.1", 0), Tokens) as tokens,
        closing(servers.Relay(registry.port, challenge)) as relay,
    ):
        threading.Thread(target=tokens.serve_forever, daemon=True).start()
        host, realm = relay.url.removeprefix("http://"), f"http://127.0.0.1:{tokens.server_port}"
        project.write({"docker/config.json": json.dumps({"auths": {host: {"auth": "Y2k6cHc="}}})})
        env = {"KCACHE_REMOTE": f"oci://{host}/team/kernels"}
        assert project.json("pull", "v1", NODE, env=env)["pulled"] == 1
        assert logins == ["Basic Y2k6cHc="]
        realm = "http://tokens.invalid"
        assert "over plain HTTP" in project.run("pull", "v1", NODE, env=env, status=1).stderr
        tokens.shutdown()


@pytest.mark.long
def test_a_registry_that_is_down_slow_or_refusing_changes_nothing(project, registry, tmp_path):
    push(project, "v1")
    push(project, "v2", B)
    (closed,) = servers.free_ports(1)

    faults = {
        "timed out": lambda data: time.sleep(5),
        "too slow": lambda data: time.sleep(0.02) if data in b'"' else None,
        "answers 503": lambda data: b"HTTP/1.0 503 Busy\r\n\r\n",
        "needs a login (403)": lambda data: b"HTTP/1.0 403 No\r\n\r\n",
        "is not a registry's": lambda data: b"HTTP/1.0 404 No\r\nContent-Type: text/html\r\n\r\n",
        "not a registry's": lambda data: b"HTTP/1.0 200 OK\r\n\r\n<html>",
    }
    for said, fault in faults.items():
        with closing(
            servers.Relay(registry.port, fault, 1 if said == "too slow" else 999)
        ) as relay:
            remote = f"{relay.url.replace('http', 'oci')}/team/kernels"
            env = {"KCACHE_REMOTE": remote, "KCACHE_REMOTE_TIMEOUT": "0.5"}
            command = ("list", "--remote") if "registry" in said else ("pull", "v1")
            assert said in project.run(*command, NODE, env=env, status=1).stderr
    down = {"KCACHE_REMOTE": f"oci://127.0.0.1:{closed}/kernels"}
    for command in (("pull", "v1", NODE), ("push", "--pin=v1"), ("list", "--remote"), ("doctor",)):
        result = project.run(*command, env=down, status=1)
        assert "Connection refused" in unwrapped(result.stdout + result.stderr)
    with closing(servers.Registry(tmp_path / "mirror", is_read_only=True)) as mirror:
        env = {"KCACHE_REMOTE": f"oci://{mirror.host}/kernels"}
        assert "answers 405" in project.run("push", "--pin=v1", env=env, status=1).stderr
        assert project.json("list", "--remote", env=env) == {"releases": []}
    assert not files_in("node")


@pytest.mark.long
def test_an_image_that_is_cut_or_altered_changes_nothing(project, registry):
    make_key("ci")
    push(project, "v1", A, "--sign=ci.pem")
    for layer in fetched(registry, "v1")[1]["layers"]:
        whole = (file := registry.blob(layer["digest"])).read_bytes()
        for damaged in (whole[:-9], whole[:4] + b"\1" + whole[5:], whole + b"\0", whole[::-1]):
            file.write_bytes(damaged)
            assert "Nothing was pulled" in project.run("pull", "v1", NODE, status=1).stderr
        file.write_bytes(whole[:-9])
        assert "have that deleted" in project.run("push", "--pin=v1", status=1).stderr
        file.write_bytes(whole)

    def flipped(files):
        return {name: data[:-1] + bytes([data[-1] ^ 1]) for name, data in files.items()}

    for number, change, said in [
        (0, flipped, "damaged or altered"),
        (0, lambda files: {"../../outside": b"x"}, "is missing"),
        (1, flipped, "cut short or altered"),
    ]:
        repacked(registry, "v1", number, change)
        assert said in project.run("pull", "v1", NODE, status=1).stderr
        project.run("push", "--pin=v1")  # which mends it
    push(project, "unsigned", B)
    trusting = {"KCACHE_TRUSTED_KEYS": "ci.pub"}
    assert "not signed" in project.run("pull", "unsigned", NODE, env=trusting, status=1).stderr
    assert not files_in("node") and not list(project.root.parent.rglob("outside"))
    assert project.json("pull", "v1", NODE, env=trusting)["pulled"] == 1


@pytest.mark.long
def test_other_images_are_neither_pulled_nor_listed_nor_lost(project, registry):
    push(project, "v1")
    repacked(registry, "v1", 1, lambda files: {"etc/hostname": b"app"}, "app")
    copy(at(registry, "v1"), at(registry, "latest"))
    assert (
        "not one that `kcache push` has made" in project.run("pull", "app", NODE, status=1).stderr
    )
    assert "that of 'v1'" in project.run("pull", "latest", NODE, status=1).stderr
    assert "did you mean 'v1'" in project.run("pull", "v11", NODE, status=1).stderr
    assert [x["name"] for x in project.json("list", "--remote")["releases"]] == ["v1"]
    assert "is no release" in push(project, "app", status=1)["error"]
    assert "with other files" in push(project, "v1", B, status=1)["error"]
    project.run("push", "--pin=v1", "--force")
    copy(at(registry, "v1"), at(registry, "v1"), "--format=v2s2")  # as a mirror may
    project.run("pull", "v1", NODE)
    assert value_in(project.build(store="node").binary) == B


@pytest.mark.long
def test_a_lookup_does_not_ask_a_registry_and_says_so(project, registry):
    asked = []
    with closing(servers.Relay(registry.port, asked.append)) as relay:
        env = {"KCACHE_REMOTE": f"{relay.url.replace('http', 'oci')}/kernels"}
        project.with_header()
        app = python(f"for v in (1, 2): nvrtc(f'#define V {{v}}' + {KERNEL!r})")
        for command in (("run", *app), ("warm",)):
            assert project.run(*command, env=env).stderr.count("never asks") == 1
        assert "never asks" in project.run("push", env=env, status=2).stderr
        assert "never asks" not in project.run("warm", "--pin=a/b", "--arch=80", env=env).stderr
        assert "can't be a tag" in project.run("push", "--pin=a/b", env=env, status=2).stderr
        assert not asked
        assert "never asks" in unwrapped(project.run("doctor", env=env, status=None).stdout)
    for url in ("oci://host", "oci://host/Kernels", "oci://host/k:v1", "oci://me:hush@host/k"):
        said = project.run("pull", "v1", env={"KCACHE_REMOTE": url}, status=2).stderr
        assert "oci://HOST/REPOSITORY" in said and "hush" not in said


def test_a_mangled_manifest_is_read_or_refused():
    from kcache.store.oci import image  # which needs oras

    rng = random.Random(33)
    layer = {"digest": f"sha256:{'a' * 64}", "size": 9}
    junk = [None, -1, 1e999, "../x", [], {}, [layer], layer | {"digest": "../../v2"}, "9" * 5000]
    for _ in range(500):
        fields = {"layers": [dict(layer), dict(layer)], "annotations": {"kcache.bytes": "1"}}
        place = rng.choice([fields, fields["annotations"], *fields["layers"]])
        place[rng.choice(list(place))] = rng.choice(junk)
        try:
            parsed = image.parse(json.dumps(fields).encode())
        except DamagedError:
            continue
        assert parsed.entries.digest == parsed.document.digest == layer["digest"]
