"""With trusted keys, nothing from a bundle, a layer or a remote is used unless it is signed."""

import gzip
import io
import os
import random
import shutil
import time
from pathlib import Path

import pytest
from cupy_programs import python
from support import KERNEL, A, B, altered, entry_in, make_key, read_entry, value_in

import kcache
from kcache.model.entryfile import checksum
from kcache.store import bundle, releases, signing
from kcache.store.signing import Trust

TRUSTING = {"KCACHE_TRUSTED_KEYS": "ci.pub"}


@pytest.fixture(autouse=True)
def signed(project, tmp_path):
    """The release v1, for two targets, as a bundle, a layer and a remote."""
    pytest.importorskip("obstore")
    make_key("ci")
    make_key("stranger")
    project.with_header()
    ci = {"env": {"KCACHE_DIR": "layer", "KCACHE_REMOTE": f"file://{project.root}/remote"}}
    project.run("warm", "--arch=80,90", "--pin=v1", **ci)
    project.run("export", "v1.kcache", "--pin=v1", "--sign=ci.pem", **ci)
    project.run("push", "--pin=v1", **ci)


def behind(place):
    is_layer = place == "layer"
    return (
        {"KCACHE_LAYERS": place} if is_layer else {"KCACHE_REMOTE": f"file://{os.getcwd()}/{place}"}
    )


def forged(data, **changes):
    """Return an entry file whose code stores B, with its key and a checksum that both hold."""
    entry = entry_in(data)
    binary = entry.binary.replace(A.to_bytes(4, "little"), B.to_bytes(4, "little"))
    return altered(entry, binary, **changes).file.read()


def test_no_byte_of_a_signed_bundle_can_be_altered(project):
    def imported(data):
        release, files = bundle.read(io.BufferedReader(io.BytesIO(data)))
        Trust(["ci.pub"]).check(release)
        return release, [entry.file.read() for entry in files]

    packed, rng = Path("v1.kcache").read_bytes(), random.Random(42)
    whole, archive = imported(packed), gzip.decompress(packed)
    # Someone who alters the archive itself can pack it again, with a checksum that gzip accepts.
    places = [(packed, at) for at in rng.sample(range(len(packed)), 300)]
    places += [(archive, at) for at in [*range(1536, 2400), *rng.sample(range(len(archive)), 300)]]
    refused = 0
    for data, at in places:
        changed = data[:at] + bytes([data[at] ^ rng.randint(1, 255)]) + data[at + 1 :]
        try:
            assert whole == imported(
                changed if data is packed else packed[:10] + gzip.compress(changed, 1)[10:]
            )
        except kcache.KcacheError:
            refused += 1
    assert refused > len(places) // 2  # the rest are in padding


@pytest.mark.long
@pytest.mark.parametrize(
    ("attack", "said"),
    [
        ("replace an entry", "does not list"),
        ("drop an entry", "lacks the entry"),
        ("list the forgery", "does not match its document"),
        ("drop the signature", "is not signed"),
        ("drop the release", "is not signed"),
        ("sign it again", "not among the trusted keys"),
    ],
)
def test_a_bundle_that_is_packed_again_is_refused(project, attack, said):
    release, files = bundle.read(io.BufferedReader(io.BytesIO(Path("v1.kcache").read_bytes())))
    files = list(files)
    if attack == "drop an entry":
        files.pop()
    else:
        files[0] = entry_in(forged(files[0].file.read()))
    sums = {releases.path(file): checksum(file) for file in files}
    theirs = releases.Release.of("v1", sums)
    release = {
        "list the forgery": theirs._replace(signer=release.signer, signature=release.signature),
        "drop the signature": theirs,
        "drop the release": None,
        "sign it again": signing.signed(theirs, "stranger.pem"),
    }.get(attack, release)
    with open("bad.kcache", "wb") as stream:
        bundle.write(stream, bundle.Bundle(release, files))
    assert said in project.run("import", "bad.kcache", "--pin=v1", env=TRUSTING, status=1).stderr
    assert not project.keys() and not list(project.store.glob("v1/[pr]*/*"))


@pytest.mark.long
@pytest.mark.parametrize("place", ["layer", "remote"])
@pytest.mark.parametrize("attack", ["replace", "add", "swap", "flip", "rewrite the document"])
def test_altered_code_in_a_layer_or_a_remote_is_never_served(project, place, attack):
    paths = [*Path(place).glob("v2/entries/*/*/*"), *Path(place).glob(f"v2/{'?' * 64}/*")]
    other, victim = sorted(paths, key=lambda path: read_entry(path).arch)
    data, rng = victim.read_bytes(), random.Random(attack)
    if attack == "add":  # a newer entry with a key of its own, which a lookup tries first
        inputs = entry_in(data).inputs
        inputs = inputs._replace(includes=inputs.includes.with_condition("checked", "again"))
        added = forged(data, inputs=inputs, includes_digest=inputs.includes.digest)
        victim.with_name(entry_in(added).key).write_bytes(added)
    elif attack == "swap":
        victim.write_bytes(other.read_bytes())
    elif attack == "flip":
        at = rng.randrange(len(data))
        victim.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    else:
        victim.write_bytes(forged(data))
    if attack == "rewrite the document":
        (document,) = Path(place).rglob("*.release")
        old, sums = releases.read(str(document)), (data[9:41].hex(), forged(data)[9:41].hex())
        document.write_bytes(
            old._replace(document=old.document.replace(*map(str.encode, sums))).encode()
        )
    build = ("build", "k.cu", "--arch=90", "-o", "k.cubin")
    if attack in ("replace", "add"):  # the attack works where nothing is checked
        project.run(*build, "--cache-dir=unguarded", env=behind(place))
        assert value_in(Path("k.cubin").read_bytes()) == B
    result = project.run(*build, env=behind(place) | TRUSTING)
    assert value_in(Path("k.cubin").read_bytes()) == A
    assert ("1 cached" if attack == "add" else "1 built") in result.stdout
    assert result.stderr.count("warning") == (0 if (attack, place) == ("add", "remote") else 1)
    if place == "remote" and attack != "add":
        project.run("pull", "v1", "--cache-dir=node", env=behind(place) | TRUSTING, status=1)
        assert not list(Path("node").glob("v2/entries/*"))


def test_a_pulled_store_serves_as_a_signed_layer(project):
    project.run("pull", "v1", "--cache-dir=image", env=behind("remote") | TRUSTING)
    project.run("prune", "--cache-dir=image")
    with kcache.Cache(layers=["image"], trusted_keys=["stranger.pub", "ci.pub"]) as cache:
        assert [outcome.origin for outcome in cache.warm(arch="80,90")] == ["layer", "layer"]
    stranger = {"KCACHE_LAYERS": "image", "KCACHE_TRUSTED_KEYS": "stranger.pub"}
    assert (
        "has no release that a trusted key"
        in project.run("doctor", "-q", env=stranger, status=1).stdout
    )


def test_signing_does_not_launder_a_layers_forgery(project):
    victim = next(Path("layer").glob("v2/entries/*/*/*"))
    victim.write_bytes(forged(victim.read_bytes()))
    flags = ("export", "new.kcache", "--pin=v1", "--sign=ci.pem")
    said = project.run(*flags, env=behind("layer") | TRUSTING, status=1).stderr
    assert "no trusted release lists it" in said and not Path("new.kcache").exists()


@pytest.mark.long
@pytest.mark.parametrize("fault", ["no extra", "no file", "not a key", "a private key"])
def test_a_missing_extra_or_a_bad_key_never_turns_the_check_off(project, fault):
    project.write({"hide/cryptography/__init__.py": "raise ImportError", "junk.pub": "junk"})
    keys = {"no file": "gone.pub", "not a key": "ci.pub:junk.pub", "a private key": "ci.pem"}
    env = {"KCACHE_TRUSTED_KEYS": keys.get(fault, "ci.pub")}
    if fault == "no extra":
        env["PYTHONPATH"] = f"{project.root}/hide:{os.environ.get('PYTHONPATH', '')}"
    said, status = ("the sign extra", 1) if fault == "no extra" else ("trusted_keys: ", 2)
    assert said in project.run("import", "v1.kcache", env=env, status=status).stderr
    result = project.run("warm", "--arch=80,90", env=env | behind("layer"))
    assert "2 built" in result.stdout and result.stderr.count(said) == 1


def test_key_files_as_windows_saves_them(project):
    for name in ("ci.pem", "ci.pub"):
        Path(name).write_bytes(Path(name).read_text().replace("\n", "\r\n").encode("utf-16"))
    project.run("export", "again.kcache", "--pin=v1", "--sign=ci.pem", "--cache-dir=layer")
    assert Path("again.kcache").read_bytes() == Path("v1.kcache").read_bytes()
    project.run("import", "again.kcache", env=TRUSTING)
    assert (
        "not an Ed25519 private key"
        in project.run(
            "export", "b", "--pin=v1", "--sign=ci.pub", "--cache-dir=layer", status=2
        ).stderr
    )


def test_a_program_gets_one_warning_and_a_strict_run_fails(project):
    sources = [f"#define V {value}{KERNEL}" for value in (A, B)]
    app = python(f"os.chdir('/')\nfor source in {sources!r}: nvrtc(source)")
    project.run("run", "--cache-dir=unsigned", *app)
    env = {"KCACHE_LAYERS": "unsigned"} | TRUSTING
    assert project.run("run", *app, env=env).stderr.count("no trusted release lists it") == 1
    assert project.json("stats")["misses_by_reason"] == {"untrusted": 2}
    shutil.rmtree(project.store)
    project.run("run", "--strict", *app, env=env, status=1)


def test_a_layers_pin_counts_only_under_its_signed_name(project):
    shutil.copy("layer/v1/pins/v1.pin", "layer/v1/pins/v2.pin")
    env = behind("layer") | TRUSTING
    project.run("export", "b", "--pin=v1", "--sign=ci.pem", env=env)
    for command in (("list",), ("export", "b", "--sign=ci.pem")):
        assert (
            "not that of a trusted" in project.run(*command, "--pin=v2", env=env, status=1).stderr
        )
    bad_key = {"KCACHE_TRUSTED_KEYS": "gone.pub"}
    assert project.json("inspect", "v1.kcache", env=bad_key)["release"]["trusted"] is False


def test_doctor_finds_a_signed_layer_that_was_altered(project):
    victim = next(Path("layer").glob("v2/entries/*/*/*"))
    victim.write_bytes(forged(victim.read_bytes()))
    said = project.run("doctor", "-q", env=behind("layer") | TRUSTING, status=1).stdout
    assert "1 entry of the release 'v1'" in said


def test_a_running_service_sees_a_release_that_is_pushed_later(project):
    ci = {"env": {"KCACHE_DIR": "layer"} | behind("remote")}
    with kcache.Cache(remote=ci["env"]["KCACHE_REMOTE"], trusted_keys=["ci.pub"]) as cache:
        assert cache.warm(arch="90")[0].origin == "remote"
        project.run("warm", "--arch=86", "--pin=v2", **ci)
        project.run("push", "--pin=v2", "--sign=ci.pem", **ci)
        time.sleep(0.5)  # the releases are listed at most twice a second
        assert cache.warm(arch="86")[0].origin == "remote"
