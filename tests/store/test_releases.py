"""A release travels whole or not at all, through a remote or a bundle."""

import fcntl
import hashlib
import json
import os
import random
import resource
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import servers
from cupy_programs import python
from support import KERNEL, KILLED_AT_CALL, A, B, counts, make_key, unwrapped, value_in

from kcache.store import releases
from kcache.util.errors import DamagedError

NODE = "--cache-dir=node"
SERVICE_ACCOUNT = {
    "private_key": "hush-hush",
    "private_key_id": "",
    "client_email": "",
    "disable_oauth": True,
}
# For `python -c`, with the arguments True or False and a command: its clock runs fast, and with
# False the file system has no flock.
IMPATIENT = """if True:
    import errno, fcntl, sys, time
    from kcache.__main__ import main
    def refuse(*_): raise OSError(errno.ENOLCK, "No locks available")
    fcntl.flock = fcntl.flock if sys.argv.pop(1) == "True" else refuse
    time.monotonic = lambda real=time.monotonic: real() * 1000
    main()
"""


@pytest.fixture(autouse=True)
def remote(project, monkeypatch, tmp_path):
    pytest.importorskip("obstore")
    monkeypatch.setenv("KCACHE_REMOTE", f"file://{tmp_path}/remote")
    (tmp_path / "remote").mkdir()
    make_key("ci")
    return tmp_path / "remote"


def files_of(store):
    return {path.name: path.read_bytes() for path in Path(store).glob("v2/entries/*/*/*")}


def is_untouched(store):
    return not files_of(store) and not [
        *Path(store).rglob("*.pin"),
        *Path(store).rglob("*.release"),
    ]


@pytest.mark.parametrize("server", ["s3", "az"])
@pytest.mark.xdist_group("s3")
@pytest.mark.short
@pytest.mark.long
def test_the_journey_from_a_recording_to_an_audited_start(project, monkeypatch, tmp_path, server):
    (folder := tmp_path / "server").mkdir()
    with closing({"s3": servers.SeaweedFS, "az": servers.Azurite}[server](folder)) as running:
        for name, value in running.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("KCACHE_REMOTE", f"{server}://kernels/app")
        app = python(f"print(nvrtc({f'#define V {A}' + KERNEL!r}).hex())")
        stock = bytes.fromhex(project.run(*app[2:], program=[sys.executable]).stdout)
        project.run("run", "--record=app.jsonl", "--cache-dir=gpu", *app)
        for store, name in (("ci", "v42"), ("rebuilt", "v 43/ü~")):
            remote_off = {"KCACHE_REMOTE": ""}
            flags = (f"--cache-dir={store}", f"--pin={name}")
            project.run("warm", "app.jsonl", "--arch=90", "--strict", *flags, env=remote_off)
            assert project.json("push", "--sign=ci.pem", *flags)["pushed"] == 1
        monkeypatch.setenv("KCACHE_TRUSTED_KEYS", "ci.pub")
        assert project.json("pull", "v 43/ü~") == {"pulled": 1, "present": 0, "pin": "v 43/ü~"}
        assert project.json("pull", "v42")["pulled"] == 1
        builds = {*files_of("ci").values(), *files_of("rebuilt").values()}
        assert {*files_of(project.store).values()} == builds and len(builds) == 2
        served = bytes.fromhex(project.run("run", "--audit", "--report=start.json", *app).stdout)
        assert value_in(served) == value_in(stock)
        assert json.loads(Path("start.json").read_text())["hits_by_origin"] == {"store": 1}
        assert (
            project.json("warm", "app.jsonl", "--arch=90", NODE)["kernels"][0]["origin"] == "remote"
        )

        secret = {"s3": "AWS_SECRET_ACCESS_KEY", "az": "AZURE_STORAGE_ACCOUNT_KEY"}[server]
        said = project.run("pull", "v42", env={secret: "d3Jvbmcta2V5"}, status=1).stderr
        assert "can't use the remote" in said and "d3Jvbmcta2V5" not in said


def test_a_push_takes_just_the_pin_and_takes_it_from_layers_too(project, remote):
    project.with_matrix(3)
    project.run("warm", "--cache-dir=layer", "--arch=80,90")
    layered = {"env": {"KCACHE_LAYERS": "layer"}}
    project.run("warm", "--pin=v1", "--arch=90,86", **layered)
    assert [project.json("push", "--pin=v1", **layered)["pushed"] for _ in range(2)] == [6, 0]
    assert len(list(remote.glob("v2/*/*"))) == 6
    assert "left out 3 entries of the layer" in project.run("push", **layered).stderr
    assert "lacks 3 entries" in project.run("push", "--pin=v1", status=1).stderr
    pulls = [project.json("pull", "v1", NODE) for _ in range(2)]
    assert [(each["pulled"], each["present"]) for each in pulls] == [(6, 0), (0, 6)]
    assert project.json("prune", "--max-size=0", NODE)["remaining"] == 6
    assert counts(project.json("warm", "--check", "--arch=90,86", NODE)) == (0, 6, 0)
    assert "did you mean 'v1'" in project.run("pull", "v11", status=1).stderr


def test_rolling_back_is_pulling_the_older_name(project):
    for name, value in (("v1", A), ("v2", B)):
        project.with_header(value)
        project.run("warm", f"--pin={name}")
        project.run("push", f"--pin={name}")
    project.run("pull", "v2", NODE)
    project.with_header(A)
    project.run("warm", "--check", NODE, status=1)
    project.run("pull", "v1", NODE)
    outcome = project.build(store="node")
    assert (outcome.origin, value_in(outcome.binary)) == ("store", A)


def test_list_and_inspect_show_what_a_release_holds(project):
    project.with_header()
    project.run("warm", "--arch=80,90", "--pin=v1")
    project.run("warm", "--arch=86")
    project.run("export", "v1.kcache", "--pin=v1", "--sign=ci.pem")
    der = subprocess.check_output(["openssl", "pkey", "-pubin", "-in", "ci.pub", "-outform", "DER"])
    trusting = {"env": {"KCACHE_TRUSTED_KEYS": "ci.pub"}}
    project.run("import", "v1.kcache", "--pin=v1", NODE, **trusting)
    for command in (("inspect", "v1.kcache"), ("list", "--pin=v1"), ("list", "--pin=v1", NODE)):
        shown = project.json(*command, **trusting)
        release = shown["release"]
        assert [entry["name"] for entry in shown["entries"]] == ["k", "k"]
        assert (release["name"], release["targets"]) == ("v1", {"sm_80": 1, "sm_90": 1})
        assert release["clients"] == {"cupy": 2} and "NVRTC" in next(iter(release["compilers"]))
        assert (release["signer"], release["trusted"]) == (hashlib.sha256(der).hexdigest(), True)
        assert "not checked" in unwrapped(project.run(*command).stdout)
    assert len(project.json("list", "--client=cupy")["entries"]) == 3
    assert project.json("list", "--client=triton")["entries"] == []


def test_a_release_is_passed_on_with_its_signature(project):
    project.with_header()
    project.run("warm", "--pin=v1")
    project.run("push", "--pin=v1", "--sign=ci.pem")
    project.run("pull", "v1", NODE)
    project.run("export", "v1.kcache", "--pin=v1", NODE)
    trusting = {"env": {"KCACHE_TRUSTED_KEYS": "ci.pub", "KCACHE_DIR": "far"}}
    renamed = project.run("import", "v1.kcache", "--pin=live", **trusting)
    assert "holds the release 'v1'" in renamed.stderr
    assert project.json("stats", **trusting)["pins"] == {"live": 1}
    project.run("prune", "--all", **trusting)
    assert is_untouched("far")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("entry gone", "is missing"),
        ("entry cut", "damaged or altered"),
        ("document cut", "cut short or altered"),
        ("document too large", "over 64 MiB"),
        ("document newer", "upgrade kcache"),
        ("document of another", "is that of 'v0'"),
    ],
)
def test_a_bad_release_is_refused_and_changes_nothing(project, remote, fault, said):
    project.with_matrix(3)
    for name in ("v0", "v1"):
        project.run("warm", f"--pin={name}")
        project.run("push", f"--pin={name}")
    entry, document = max(remote.glob("v2/*/*")), remote / "releases-v1/v1.release"
    data = document.read_bytes()
    {
        "entry gone": entry.unlink,
        "entry cut": lambda: os.truncate(entry, 100),
        "document cut": lambda: document.write_bytes(data[: data.index(b"\n") + 1]),
        "document too large": lambda: os.truncate(document, releases.MAX_BYTES + 1),
        "document newer": lambda: document.write_bytes(data.replace(b'n": 1', b'n": 2')),
        "document of another": lambda: shutil.copy(document.with_stem("v0"), document),
    }[fault]()
    assert said in project.run("pull", "v1", NODE, status=1).stderr
    assert is_untouched("node")
    project.run("push", "--pin=v1")
    assert project.json("pull", "v1", NODE)["pulled"] == 3 == len(list(remote.glob("v2/*/*")))


def test_documents_survive_a_round_trip_and_no_change_to_one_goes_unnoticed():
    rng = random.Random(22)
    for _ in range(30):
        name = "".join(rng.choices('v1 ./%\n"ü\udc80', k=rng.randint(1, 9)))
        paths = (f"v1/{rng.randbytes(32).hex()}/{rng.randbytes(32).hex()}" for _ in range(2))
        release = releases.Release.of(name, {path: rng.randbytes(32).hex() for path in paths})
        release = release._replace(
            **rng.choice([{}, {"signer": bytes(32), "signature": bytes(64)}])
        )
        data = release.encode()
        assert releases.decode(data) == release
        for at in rng.sample(range(len(data)), 40):
            for bad in (data[:at], data[:at] + bytes([data[at] ^ 0x20]) + data[at + 1 :]):
                with pytest.raises(DamagedError):
                    releases.decode(bad)


def test_a_bundle_without_a_release_can_be_pinned_but_not_signed(project):
    project.with_header()
    project.run("warm", "--pin=v1")
    project.run("export", "plain.kcache")
    assert project.json("import", "plain.kcache", "--pin=old", NODE)["pin"] == "old"
    assert "needs --pin" in project.run("export", "b", "--sign=ci.pem", status=2).stderr


def test_a_write_that_fails_takes_the_new_entries_back(project):
    project.with_matrix(3)
    project.run("warm", "--pin=v1")
    project.run("push", "--pin=v1")
    project.write({"node/v1/pins": "a file, where a folder should be"})
    assert "can't write" in project.run("pull", "v1", NODE, status=1).stderr
    assert not files_of("node")


@pytest.mark.parametrize("stride", [pytest.param(1, marks=pytest.mark.long), 5])
def test_a_pull_that_is_killed_at_any_point_pins_all_or_nothing(project, stride):
    project.with_matrix(2)
    project.run("warm", "--pin=v1", "--cache-dir=ci")
    project.run("push", "--pin=v1", "--sign=ci.pem", "--cache-dir=ci")
    for call in count(1 + stride // 2, stride):
        shutil.rmtree(project.store, ignore_errors=True)
        killer = [sys.executable, "-c", KILLED_AT_CALL, str(call)]
        if project.run("pull", "v1", program=killer, status=None).returncode == 0:
            break
        assert project.json("verify")["short_pins"] == {}
        project.run("pull", "v1")
        assert files_of(project.store) == files_of("ci")
    assert call > 10


@pytest.mark.long
@pytest.mark.parametrize("uploaded", [0, 20, 40])
def test_a_push_that_is_killed_never_shows_half_a_release(project, remote, uploaded):
    project.with_matrix(40)
    project.run("warm", "--pin=v1")
    script = f"""if True:
        import itertools, os, obstore.store as stores
        from kcache.__main__ import main
        put, calls = stores.LocalStore.put, itertools.count()
        def put_or_die(*arguments, **keywords):
            if next(calls) == {uploaded}: os.kill(os.getpid(), 9)
            return put(*arguments, **keywords)
        stores.LocalStore.put = put_or_die
        main()
    """
    project.run("-c", script, "push", "--pin=v1", program=[sys.executable], status=-9)
    assert "has no release" in project.run("pull", "v1", NODE, status=1).stderr
    project.run("push", "--pin=v1")
    project.run("pull", "v1", NODE)
    assert files_of("node") == files_of(project.store)


@pytest.mark.long
@pytest.mark.parametrize(
    ("url", "variables"),
    [
        (
            "az://kernels",
            {"AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_SAS_KEY": "sv=1&sig=hush-hush"},
        ),
        (
            "gs://kernels",
            {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(SERVICE_ACCOUNT)},
        ),
        ("gs://kernels", {"GOOGLE_SERVICE_ACCOUNT_KEY": '{"disable_oauth": "hush-hush"}'}),
    ],
)
def test_credentials_of_every_kind_stay_out_of_errors(project, url, variables):
    closed = f"http://127.0.0.1:{servers.free_ports(1)[0]}"
    endpoints = {"AZURE_STORAGE_ENDPOINT": closed, "GOOGLE_BASE_URL": closed}
    said = project.run("pull", "v1", env=variables | endpoints | {"KCACHE_REMOTE": url}, status=1)
    assert "can't use the remote" in said.stderr and "hush" not in said.stderr
    assert (
        "not in the URL"
        in project.run("pull", "v1", env={"KCACHE_REMOTE": f"{url}?sig=x"}, status=2).stderr
    )


def test_each_release_keeps_its_own_build_until_it_is_dropped(project):
    project.with_header()
    for name in ("v1", "v2"):  # two builds of one key
        project.run("warm", f"--pin={name}", f"--cache-dir={name}", env={"KCACHE_REMOTE": ""})
        project.run("push", f"--pin={name}", "--sign=ci.pem", f"--cache-dir={name}")
    project.run("pull", "v1")
    (project.store / "v1/pins/v2.pin").mkdir()
    assert "can't write" in project.run("pull", "v2", status=1).stderr
    assert files_of(project.store) == files_of("v1")
    (project.store / "v1/pins/v2.pin").rmdir()
    project.run("pull", "v2")
    project.run("prune", "--max-size=0")
    assert project.json("verify")["checked"] == 2 and project.json("stats")["entries"] == 1
    for name in ("v1", "v2"):
        assert project.json("list", f"--pin={name}")["release"]["signer"]
        assert project.json("push", f"--pin={name}")["pushed"] == 0
    project.run("prune", "--unpin=v1")
    assert [*files_of(project.store).values()] == [*files_of("v2").values()]
    assert len(list(project.store.rglob("*.release"))) == 1
    trusting = {"KCACHE_LAYERS": project.store, "KCACHE_TRUSTED_KEYS": "ci.pub"}
    assert not project.run("warm", "--check", NODE, env=trusting).stderr


def test_a_push_replaces_another_release_only_by_force(project):
    project.with_header(A)
    project.run("warm", "--pin=v1")
    for flags in ([], ["--sign=ci.pem"], ["--sign=ci.pem"]):
        project.run("push", "--pin=v1", *flags)
    make_key("other")
    assert "another key" in project.run("push", "--pin=v1", "--sign=other.pem", status=1).stderr
    project.with_header(B)
    project.run("warm", "--pin=v1")
    for flags, said in (([], "is unsigned"), (["--sign=ci.pem"], "with other files")):
        assert said in project.run("push", "--pin=v1", *flags, status=1).stderr
    for value in (A, B):
        project.run("pull", "v1", NODE)
        project.with_header(value)
        project.run("warm", "--check", NODE)
        project.run("push", "--pin=v1", "--force")


def test_a_pull_with_nothing_to_write_succeeds_on_a_full_disk(project):
    project.with_matrix(2)
    project.run("warm", "--pin=v1")
    project.run("push", "--pin=v1")
    project.run("pull", "v1", NODE)
    full = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (0, 0))
    assert project.json("pull", "v1", NODE, preexec_fn=full)["present"] == 2
    assert (
        "can't write"
        in project.run("pull", "v1", "--cache-dir=new", preexec_fn=full, status=1).stderr
    )


def test_an_import_with_auto_prune_spares_the_entries_that_were_there(project):
    project.with_matrix(2)
    project.run("warm")
    project.run("export", "all.kcache")
    project.entry_files()[0].unlink()
    project.run("import", "all.kcache", env={"KCACHE_AUTO_PRUNE": 1, "KCACHE_MAX_SIZE": "1K"})
    assert len(project.entry_files()) == 2


@pytest.mark.parametrize("has_flock", [True, False])
def test_no_command_goes_on_without_the_pins_lock(project, has_flock):
    project.with_matrix(2)
    project.run("warm", "--pin=v1")
    project.run("export", "v1.kcache", "--pin=v1")
    (project.store / "v1/locks/pins.holder").write_text("another machine 1 a")
    impatient = [sys.executable, "-c", IMPATIENT, str(has_flock)]
    with open(project.store / "v1/locks/pins", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for words in (
            ["warm", "--pin=v2"],
            ["import", "v1.kcache", "--pin=v2"],
            ["prune", "--all"],
        ):
            assert "can't lock the pins" in project.run(*words, program=impatient, status=1).stderr
    assert project.json("stats")["pins"] == {"v1": 2} and len(project.entry_files()) == 2
    (project.store / "v1/locks/pins.holder").unlink()
    project.run("prune", "--all", program=impatient)
    assert not project.entry_files()


@pytest.mark.parametrize("event", ["os.link", "os.rename"])
def test_an_import_puts_back_an_entry_that_is_pruned_while_it_runs(project, event):
    project.with_matrix(2)
    project.run("warm", "--pin=v1")
    project.run("export", "v1.kcache", "--pin=v1")
    script = f"""if True:
        import os, sys
        from kcache.__main__ import main
        left = {list(map(str, project.entry_files()))}
        def prune(event, _):
            while event == {event!r} and left: os.unlink(left.pop())
        sys.addaudithook(prune)
        main()
    """
    project.run("-c", script, "import", "v1.kcache", "--pin=v2", program=[sys.executable])
    assert project.json("verify")["checked"] == 2
