import gzip
import io
import os
import random
import tarfile
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from support import B, altered, counts, entry_in, obey_permissions

import kcache
from kcache.store import bundle, staging
from kcache.store.files import Store


@pytest.fixture
def exported(project):
    project.with_header()
    project.run("warm", "--arch=80,90")
    project.run("export", "all.kcache")
    return Path("all.kcache").read_bytes()


def import_error_of(data):
    with pytest.raises(kcache.KcacheError) as raised:
        release, files = bundle.read(io.BufferedReader(io.BytesIO(data)))
        staging.add_all(Store(os.path.abspath("target")), files, release, None)
    assert not list(Path("target").glob("v2/entries/*")) + list(Path("target").glob("v1/tmp/*"))
    return str(raised.value)


def repacked(data, change):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        members = [(member, archive.extractfile(member).read()) for member in archive]
    change(members)
    blocks = (m.tobuf(tarfile.USTAR_FORMAT) + body + bytes(-len(body) % 512) for m, body in members)
    return data[:10] + gzip.compress(b"".join(blocks) + bytes(1024))[10:]


def test_a_bundle_moves_entries_through_the_freshness_check(project, exported):
    other = {"env": {"KCACHE_DIR": "other"}}
    assert project.json("import", "all.kcache", **other) == {"imported": 2, "present": 0}
    with open("all.kcache", "rb") as pipe:
        assert project.json("import", "-", stdin=pipe, **other) == {"imported": 0, "present": 2}
    assert counts(project.json("warm", **other)) == (0, 1, 0)
    assert project.run("export", "-", text=False, **other).stdout == exported
    project.with_header(B)
    assert counts(project.json("warm", **other)) == (1, 0, 0)


def test_export_filters(project, exported):
    project.run("warm", "--pin=live")
    assert project.json("export", "b", "--arch=80")["exported"] == 1
    assert project.json("export", "b", "k*", "--pin=live")["exported"] == 1
    project.run("export", "all.kcache", "nothing", status=1)
    assert "not a bundle" in project.run("export", "k.cu", status=2).stderr
    project.run("czf", "sources.tar.gz", "k.cu", program=["tar"])
    with gzip.GzipFile(
        "", "wb", fileobj=(packed := io.BytesIO()), mtime=0, compresslevel=6
    ) as file:
        file.write(b"with the very gzip header that a bundle has")
    project.write({"notes.gz": packed.getvalue()})
    for name in ("sources.tar.gz", "notes.gz"):
        assert "not a bundle" in project.run("export", name, status=2).stderr
    project.entry_files()[0].write_bytes(b"damaged")
    project.run("export", "all.kcache", status=1)
    assert Path("all.kcache").read_bytes() == exported


def unpacks_alike(one, other):
    """Return whether both unpack to the same data. Two deflate encodings can be one bit apart."""
    with suppress(OSError, EOFError, zlib.error):
        return gzip.decompress(one) == gzip.decompress(other)
    return False


def test_truncated_and_altered_bundles_are_refused(exported):
    rng = random.Random(6)
    ends = [*range(12), *range(len(exported) - 8, len(exported))]
    for at in ends + rng.sample(range(len(exported) - 20), 60):
        import_error_of(exported[:at])
        flipped = exported[:at] + bytes([exported[at] ^ 0x10]) + exported[at + 1 :]
        if at < 10 or not unpacks_alike(flipped, exported):
            import_error_of(flipped)
    import_error_of(exported + b"more")


def member(name, kind=tarfile.REGTYPE, size=0):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, size
    return info, b""


def forged(members):
    info, data = members[1]
    entry = entry_in(data)
    inputs = entry.inputs._replace(request=replace(entry.inputs.request, source="other"))
    data = altered(entry, inputs=inputs).file.read()
    info.size = len(data)
    members[1] = info, data


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda m: m.pop(2), "added, removed or changed"),
        (lambda m: m.pop(), "added, removed or changed"),
        (lambda m: m.insert(2, member("entries/" + "0" * 64, tarfile.SYMTYPE)), "link"),
        (lambda m: m.insert(2, member("../../escape")), "not an entry"),
        (lambda m: m.insert(2, member("entries/" + "0" * 64, size=1 << 32)), "limits"),
        (lambda m: m.__setitem__(0, (m[0][0], m[0][1].replace(b"3", b"9"))), "upgrade kcache"),
        (forged, "does not follow from its inputs"),
    ],
)
def test_members_that_do_not_belong_are_refused(exported, change, said):
    assert said in import_error_of(repacked(exported, change))


@pytest.mark.long
@pytest.mark.parametrize("has_index", [True, False])
def test_a_layer_is_read_and_never_written(project, tmp_path, has_index):
    def snapshot():
        return {path: path.stat().st_mtime_ns for path in (layer, *layer.rglob("*"))}

    project.with_header()
    project.run("warm")
    layer = project.store.rename(tmp_path / "layer")
    if not has_index:
        (layer / "v2/index.sqlite").unlink()
    before = snapshot()
    layered = {"env": {"KCACHE_LAYERS": f"absent:{layer}"}, "preexec_fn": obey_permissions}
    assert project.json("warm", **layered)["kernels"][0]["origin"] == "layer" and not project.keys()
    assert project.json("inspect", "k.cu", **layered)["entries"][0]["store"] == str(layer)
    project.with_header(B)
    assert project.json("warm", **layered)["kernels"][0]["status"] == "built"
    table = project.run("list", **layered).stdout.splitlines()
    assert [line.split()[-1] for line in table[1:3]] in (["own", "L2"], ["L2", "own"])
    assert max(map(len, table[:3])) <= 80
    project.run("prune", "--all", **layered)
    project.run("verify", "--repair", **layered)
    assert snapshot() == before
