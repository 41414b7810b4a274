"""`--folder` ships what a run wrote, and never loses or ships a file of the user's."""

import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import (
    altered,
    finish,
    make_key,
    node,
    obey_permissions,
    pip_install,
    read_entry,
    records_in,
    unwrapped,
    wait_until,
)

from kcache.folders import packing, restoring
from kcache.util.errors import DamagedError

RECORD = ("run", "--record=app.jsonl")
FILL = "mkdir -p sub/empty; echo $0 >sub/code; chmod +x sub/code; echo $0 >only-$0"


def sh(script, *arguments, place="${WARP_CACHE_PATH:-cache}"):
    """Return a command that runs a script in the library's folder, or else in ./cache."""
    return ["--", "sh", "-ec", f'cd "{place}"; {script}', *arguments]


def content(folder):
    return {
        str(x.relative_to(folder)): x.read_text() for x in Path(folder).rglob("*") if x.is_file()
    }


def release(project, name, folder, *command, env=None):
    Path("app.jsonl").unlink(missing_ok=True)
    project.run(*RECORD, f"--folder={folder}", *(command or sh(FILL, name)), env=env)
    project.run("warm", "app.jsonl", "--strict", f"--pin={name}", env=env)


@pytest.mark.short
def test_a_named_folder_reaches_a_new_node_without_the_users_files(project):
    project.write({"mine/secret": "mine"})
    make_key("ci")
    script = (
        f'test -z "$(ls -A)"; {FILL}; pwd >path.json; ln -s sub/code link; touch -d @77 path.json'
    )
    release(project, "v1", "Warp", *sh(script, "v1"), env={"WARP_CACHE_PATH": "mine"})
    assert content("mine") == {"secret": "mine"}
    project.run("export", "v1.kcache", "--pin=v1", "--sign=ci.pem")
    new = node("new") | {"KCACHE_TRUSTED_KEYS": "ci.pub", "XDG_CACHE_HOME": f"{project.root}/new"}
    project.run("import", "v1.kcache", "--pin=v1", env=new)
    script = (
        'test -x sub/code -a -d sub/empty -a "$(cat path.json)" = "$PWD"; stat -c %Y path.json; pwd'
    )
    checked = ("run", "--pin=v1", "--audit", "--strict", "--report=start.json")
    time, path = project.run(*checked, *sh(script), env=new).stdout.split()
    assert time == "77" and path.startswith(new["HOME"])
    shipped = {"sub/code": "v1\n", "link": "v1\n", "only-v1": "v1\n", "path.json": f"{path}\n"}
    assert content(path) == shipped
    assert json.loads(Path("start.json").read_text())["clients"]["folder"]["hits"] == 1

    project.run("run", "--pin=v1", "true", env=new | {"WARP_CACHE_PATH": "mine"})
    assert content("mine").keys() == {"secret", *shipped}
    project.run("prune", "--max-size=0", env=new)
    assert content(path) == shipped
    project.run("prune", "--keep-pins=0", "--max-size=0", env=new)
    assert not os.path.exists(path) and "secret" in content("mine")


@pytest.mark.long
def test_the_users_files_come_back_however_the_run_ends(project):
    mine = {"sub/code": "mine", "sub/notes": "mine", "only-v1/in a folder": "mine"}
    project.write({f"cache/{name}": text for name, text in mine.items()})
    flags, waiting = (
        (*RECORD, "--folder=cache"),
        sh(f"{FILL}; touch ../started; exec sleep 60", "v1"),
    )
    failed = project.run(*flags, *sh(f"{FILL}; exit 3", "v1"), status=3)
    assert "not recorded, since the command failed" in failed.stderr
    project.run(*flags, "--", "no-such-program", status=127)
    for number in (signal.SIGTERM, signal.SIGKILL):
        running = project.start(*flags, *waiting)
        wait_until(Path("started").exists)
        assert "another run is using it" in project.run(*flags, "true", status=1).stderr
        running.send_signal(number)
        finish(running, -number)
        os.unlink("started")
        assert content("cache" if number == signal.SIGTERM else "cache.kcache-aside") == mine
    assert not records_in("app.jsonl") and not project.keys()

    release(project, "v1", "cache", *sh(f'test -z "$(ls -A)"; {FILL}', "v1"))
    assert content("cache").items() >= mine.items() and not os.path.exists("cache.kcache-aside")
    (entry,) = map(read_entry, project.entry_files())
    assert entry.is_host_code and set(entry.files) == {"folder", "files/sub/code", "files/only-v1"}
    said = project.run("run", "--pin=v1", "true").stderr
    assert "not restored" in said or "kept" in said
    assert content("cache").items() >= mine.items()


def test_a_rollback_replaces_and_mends_only_what_kcache_has_put_there(project):
    for name in ("v1", "v2"):
        release(project, name, "./cache")
        shutil.rmtree("cache")
    project.write({"cache/notes": "mine"})
    for name in ("v1", "v2", "v1", "v1"):
        assert not project.run("run", f"--pin={name}", "true").stderr
        assert content("cache") == {
            "notes": "mine",
            "sub/code": f"{name}\n",
            f"only-{name}": f"{name}\n",
        }
        os.truncate("cache/sub/code", 1)
    project.write({"cache/only-v2": "mine", "cache/only-v1": "edited"})
    assert "kept 1 file" in project.run("run", "--pin=v2", "true").stderr
    assert "not started" in project.run("run", "--pin=v2", "--strict", "true", status=1).stderr
    assert content("cache").items() >= {"only-v2": "mine", "only-v1": "edited"}.items()
    (changed,) = project.json("diff", "v1", "v2")["changed"]
    changes = {(each["input"], each["change"]) for each in changed["changes"]}
    assert changes == {("only-v1", "removed"), ("only-v2", "added"), ("sub/code", "changed")}


@pytest.mark.long
def test_a_program_that_replaces_its_folder_neither_ships_nor_harms_other_files(project):
    project.write({"cache/notes": "mine", "cache/a/fixed/f": "mine", "shared/notes": "theirs"})
    os.chmod("cache/a/fixed", 0o555)
    before = content(".")
    for script, status in (
        ("ln -s shared cache", 1),
        ("echo >cache", 1),
        ("mkdir -p cache/a/fixed", 1),
    ):
        command = sh(f"rmdir cache; {script}", place=".")
        project.run(*RECORD, "--folder=cache", *command, status=status, preexec_fn=obey_permissions)
        assert content(".").items() >= before.items() and not project.keys()
    assert os.stat("cache/a/fixed").st_mode & 0o777 == 0o555


@pytest.mark.long
def test_libraries_may_share_a_folder_and_a_file_may_follow_an_empty_folder(project):
    script = "echo >$TRITON_CACHE_DIR/t; mkdir $WARP_CACHE_PATH/e; echo >$WARP_CACHE_PATH/w"
    release(project, "v1", "warp", "--folder=triton", *sh(script))
    release(project, "v2", "warp", *sh("echo >e"))
    for inner in ("c/inner", "c"):
        env = {"TRITON_CACHE_DIR": "c", "WARP_CACHE_PATH": inner}
        for pin in ("v1", "v1", "v2"):
            project.run("run", f"--pin={pin}", "--audit", "--strict", "true", env=env)
        shutil.rmtree("c")


def test_ranks_share_one_restore_and_keep_what_they_write(project):
    release(project, "v1", "warp", *sh("for n in $(seq 1500); do echo $n >$n; done"))
    waiting = 'touch "$0/$$"; until test -e "$0/go"; do sleep .05; done'
    script = f"ls | wc -l; stat -c %i-%.9Z 500; echo >>1; {waiting}; wc -l <1"
    os.mkdir("ranks")
    ranks = [
        project.start("run", "--pin=v1", *sh(script, f"{project.root}/ranks")) for _ in range(3)
    ]
    wait_until(lambda: len(os.listdir("ranks")) == 3)
    project.run("prune", "--all")  # which leaves a folder that is in use
    Path("ranks/go").touch()
    (seen,) = {finish(rank).stdout for rank in ranks}
    assert seen.split()[::2] == ["1500", "4"]


@pytest.mark.long
def test_a_file_that_the_program_adds_is_a_miss(project):
    release(project, "v1", "warp")
    harmless = "touch lock; mkdir __pycache__; echo >__pycache__/a.pyc"
    project.run("run", "--pin=v1", "--audit", "--strict", *sh(harmless))
    for _ in range(2):
        said = unwrapped(project.run("run", "--pin=v1", "--audit", *sh("echo >a"), status=1).stderr)
        assert "added 1 file, such as a" in said and "`--folder warp`" in said
    said = project.run("run", "--pin=v1", "--record=again.jsonl", *sh("echo >e")).stderr
    assert "the recording lacks" in said and records_in("again.jsonl") == records_in("app.jsonl")
    project.run("run", "--pin=v1", "--audit", "--allow=warp", *sh("echo >b"))
    project.run("run", "--pin=v1", "--frozen", "--strict", *sh("echo >c"), status=1)
    assert not project.run("run", "--pin=v1", *sh("echo >d")).stderr
    assert project.json("stats")["clients"]["folder"] == {"hits": 1, "misses": 6, "bypassed": 0}
    assert [x["name"] for x in project.json("inspect", "--misses")["misses"]] == ["warp"]
    assert project.json("verify", "--rebuild")["problems"] == []
    assert "sub/code" in project.run("inspect", "warp").stdout


@pytest.mark.long
def test_recording_again_replaces_only_that_commands_folder(project):
    script = "cat $0/value >code; echo >$1-$(cat $0/value)"
    for value, command in (("1", "a"), ("1", "b"), ("2", "a")):
        project.write({"value": value})
        project.run(*RECORD, "--folder=warp", *sh(script, str(project.root), command))
    project.run("warm", "app.jsonl", "--pin=v1")
    assert project.run("run", "--pin=v1", *sh("ls; cat code")).stdout == "a-2\nb-1\ncode\n2"


@pytest.mark.long
def test_an_audit_advises_the_flag_and_a_start_names_another_version_or_gpu(project):
    def install(version):
        return pip_install(project.root / version, "vllm", version, {"vllm/__init__.py": ""})

    old, new = install("1.0"), install("2.0")
    source = (
        "import os, vllm; open(os.environ.get('VLLM_CACHE_ROOT', '.') + '/model', 'w').write('x')"
    )
    app = ("--", sys.executable, "-c", source)
    assert "`--folder vllm`" in project.run("run", "--audit", *app, env=old, status=1).stderr
    release(project, "v1", "vllm", *app, env=old)
    said = project.run("run", "--pin=v1", "--audit", "--strict", *app, env=old).stderr
    assert "--folder" not in said and "warning" not in said
    assert (
        "with vllm 1.0, but here it is 2.0" in project.run("run", "--pin=v1", *app, env=new).stderr
    )
    assert (
        "not started" in project.run("run", "--pin=v1", "--strict", *app, env=new, status=1).stderr
    )
    (file,) = project.entry_files()
    entry = read_entry(file)
    file.write_bytes(altered(entry, details={**entry.details, "GPU": "NVIDIA K80"}).file.read())
    assert "the GPU NVIDIA K80" in project.run("run", "--pin=v1", *app, env=old).stderr


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("ln -s /etc/hostname out", "leads outside"),
        ("mkdir d; ln -s .. d/up", "in a circle"),
        ("mkfifo pipe", "is a pipe"),
        ("truncate -s 2G big", "over the limit"),
        ("true", "wrote nothing"),
    ],
)
def test_a_folder_that_cannot_be_shipped_is_refused(project, script, said):
    assert said in project.run(*RECORD, "--folder=warp", *sh(script), status=1).stderr
    assert not project.keys() and not list(project.root.parent.glob("cache/kcache-folders/warp*"))


def test_wrong_calls_get_a_reason(project):
    project.write({"notes": "mine"})
    for flags, said in [
        (["--folder=wrap"], "did you mean 'warp'"),
        (["--folder=."], "no cache of its own"),
        (["--folder=/"], "no cache of its own"),
        ([f"--folder={project.store}/v2"], "no cache of its own"),
        (["--folder=./a", "--folder=a/b"], "inside another"),
        (["--pin=v1"], "no pin 'v1'"),
    ]:
        assert said in project.run(*RECORD, *flags, "true", status=2).stderr
    assert "needs --record" in project.run("run", "--folder=warp", "true", status=2).stderr
    project.run(*RECORD, "--folder=./notes", "true", status=1)
    assert content(".") == {"notes": "mine"}


def test_a_folder_that_is_unsigned_gone_or_leads_outside_is_not_restored(project):
    release(project, "v1", "./cache")
    shutil.rmtree("cache")
    make_key("ci")
    layered = {"KCACHE_LAYERS": project.store, "KCACHE_DIR": "pod", "KCACHE_TRUSTED_KEYS": "ci.pub"}
    assert "trusted" in project.run("run", "--pin=v1", "true", env=layered, status=1).stderr
    os.makedirs("cache"), os.mkdir("elsewhere"), os.symlink("../elsewhere", "cache/sub")
    assert "is a link" in project.run("run", "--pin=v1", "true").stderr
    assert not os.listdir("elsewhere")
    os.unlink(*project.entry_files())
    assert "is gone" in project.run("run", "--pin=v1", "true").stderr
    project.run("run", "--pin=v1", "--strict", "true", status=1)


def test_any_folder_comes_back_the_same_and_no_list_of_files_leads_outside(project):
    rng = random.Random(33)
    words = ["a", "folder", "files", "é b", "-x", "..a", "a\nb", "\udcff", "x" * 200]
    job = packing.job("./cache", "host", "folder", {"GPU": "none"})
    for number in range(30):
        source, target = project.root / f"{number}/in", project.root / f"{number}/deep/out"
        files = {}
        for _ in range(rng.randint(1, 9)):
            name = "/".join(rng.choices(words, k=rng.randint(1, 3))) + ".bin"
            files[name] = b"\0" + os.fsencode(source) + rng.randbytes(rng.choice([0, 9, 9999]))
        project.write({source / name: data for name, data in files.items()})
        entry = packing.pack(str(source), str(source), job)
        target.mkdir(parents=True)
        assert not restoring.restore(str(target), [packing.Contents(entry)], [], True, False).kept
        assert restoring.files_in(str(target)) == set(files)
        assert all((target / name).read_bytes() == data for name, data in files.items())

        index = json.loads(entry.binary)
        bad = rng.choice(["..", "../x", "/x", "a/../../x", "", "a//b", ".", "a\0", "unlisted/x"])
        index["folders"] += [bad.rpartition("/")[0]] * (bad != "unlisted/x")
        index["files"][bad] = [0o644, 0, 0]
        with pytest.raises(DamagedError):
            packing.Contents(altered(entry, json.dumps(index).encode()))


@pytest.mark.gpu
def test_a_child_names_the_gpu_and_leaves_its_parent_without_the_drivers_threads(project):
    code = """if True:
        import os
        from kcache.util import driver
        found, threads = driver.first_gpu_by_a_child(), len(os.listdir("/proc/self/task"))
        print(found == driver.gpus()[0], threads)"""
    assert project.run("-c", code, program=[sys.executable]).stdout == "True 1\n"
