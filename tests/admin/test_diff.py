"""`diff` and `list --remote` tell releases apart."""

import resource
from functools import partial

import pytest
from support import KERNEL, A, B, make_key


def manifest(**kernels):
    return "".join(f'[[kernel]]\nsource = "{k}.cu"\narch = "90"\n{v}\n' for k, v in kernels.items())


@pytest.fixture
def remote(monkeypatch, tmp_path):
    pytest.importorskip("obstore")
    monkeypatch.setenv("KCACHE_REMOTE", f"file://{tmp_path}/remote")
    return tmp_path / "remote"


def test_each_kind_of_change_is_named_wherever_the_releases_are(project, remote):
    plain = f"#define V 1{KERNEL}"
    names = ("same", "gone", "new", "edited")
    project.write({f"{name}.cu": f"// {name}\n{plain}" for name in names})
    project.write({"header.cu": f'#include "v.h"{KERNEL}', "v.h": f"#define V {A}\n"})
    project.write({"macro.cu": KERNEL, "matrix.cu": f"// many{KERNEL}"})
    both = {"same": "", "edited": "", "header": ""}
    listed = manifest(**both, gone="", macro="defines.V = 1", matrix="matrix.V = [1, 2]")
    project.write({"kcache.toml": listed})
    project.run("warm", "--pin=v1")
    listed = manifest(**both, new="", macro="defines.V = 2", matrix="matrix.V = [2, 3]")
    project.write({"kcache.toml": listed, "v.h": f"#define V {B}\n", "edited.cu": plain})
    project.run("warm", "--pin=v2")
    project.write({"v.h": "#error neither release has this"})

    found = project.json("diff", "v1", "v2")
    assert [(x["name"], x["defines"]) for x in found["added"]] == [("matrix", "V=3"), ("new", "")]
    assert [(x["name"], x["defines"]) for x in found["removed"]] == [
        ("gone", ""),
        ("matrix", "V=1"),
    ]
    changes = {
        x["name"]: [(y["kind"], y["input"], y["change"]) for y in x["changes"]]
        for x in found["changed"]
    }
    assert changes == {
        "edited": [("source", "edited.cu", "changed")],
        "header": [("header", "v.h", "changed")],
        "macro": [("option", "-DV=2", "was -DV=1")],
    }
    said = project.run("diff", "v1", "v2").stdout
    assert f"-#define V {A}\n    +#define V {B}" in said
    assert said.endswith("2 added, 2 removed, 3 changed, 2 the same\n")
    assert project.json("diff", "v2", "v2") == {
        "added": [],
        "removed": [],
        "changed": [],
        "same": 7,
    }

    project.run("export", "old.kcache", "--pin=v1")
    for name in ("v1", "v2"):
        project.run("push", f"--pin={name}")
    for first in ("v1", "old.kcache"):
        assert project.json("diff", first, "v2", "--cache-dir=node") == found
    assert not project.json("list", "--cache-dir=node")["entries"]
    assert "did you mean 'v2'" in project.run("diff", "v1", "v22", status=1).stderr
    assert "no pin" in project.run("diff", "v1", "v22", env={"KCACHE_REMOTE": ""}, status=2).stderr


@pytest.mark.long
def test_another_compiler_changes_every_entry(project, other_nvrtc):
    project.with_matrix(40)
    project.run("warm", "--pin=v1")
    project.run("warm", "--pin=v2", env=other_nvrtc)
    few_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (32, 32))
    changed = project.json("diff", "v1", "v2", preexec_fn=few_files)["changed"]
    assert [[y["kind"] for y in x["changes"]] for x in changed] == [["compiler"]] * 40


def test_a_remotes_releases_are_listed_with_their_signers(project, remote):
    make_key("ci")
    project.with_header()
    for name, flags in (("v10", ["--sign=ci.pem"]), ("v9 [b]ü", []), ("broken", [])):
        project.run("warm", f"--pin={name}", "--arch=80,90" if flags else "--arch=90")
        project.run("push", f"--pin={name}", *flags)
    (remote / "releases-v1/broken.release").write_text("{")
    sizes = {x["arch"]: x["size"] for x in project.json("list")["entries"]}
    signer = project.json("list", "--pin=v10")["release"]["signer"]
    assert project.json("list", "--remote", env={"KCACHE_TRUSTED_KEYS": "ci.pub"})["releases"] == [
        {
            "name": "v9 [b]ü",
            "entries": 1,
            "bytes": sizes["sm_90"],
            "signer": None,
            "trusted": False,
        },
        {
            "name": "v10",
            "entries": 2,
            "bytes": sum(sizes.values()),
            "signer": signer,
            "trusted": True,
        },
    ]
    result = project.run("list", "--remote")
    assert "v9 [b]ü" in result.stdout and "'broken' can't be pulled" in result.stderr
    assert [x["trusted"] for x in project.json("list", "--remote", "v1*")["releases"]] == [None]
    project.run("list", "--remote", "--stale", status=2)
    assert (
        "no remote" in project.run("list", "--remote", env={"KCACHE_REMOTE": ""}, status=2).stderr
    )
