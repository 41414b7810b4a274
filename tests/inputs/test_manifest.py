import pytest

import kcache
from kcache import settings


def planned(**arguments):
    return [(o.name, o.arch, o.defines) for o in kcache.Cache().warm(check=True, **arguments)]


def test_defaults_globs_defines_and_matrix(project):
    project.write({"k/a.cu": "// a", "k/deep/b.cu": "// b"})
    project.write({"kcache.toml": """
        [defaults]
        arch = 80
        defines = { ON = true, N = 1 }
        matrix = { T = ["int", "float"] }
        [[kernel]]
        source = "k/**/*.cu"
        defines = { N = 2.5 }
        [[kernel]]
        source = "k/a.cu"
        name = "own"
        arch = [9.0]
        defines = { T = "long" }
    """})  # fmt: skip
    assert planned() == [
        *((name, "sm_80", ("N=2.5", "ON=1", f"T={t}")) for name in "ab" for t in ("int", "float")),
        ("own", "sm_90", ("N=1", "ON=1", "T=long")),
    ]


def test_pyproject_is_found_from_below_and_paths_start_at_it(project, monkeypatch):
    table = '[[tool.kcache.kernel]]\nsource = "k.cu"\narch = "90"\noptions = ["-Iinc"]'
    project.write({"pyproject.toml": table, "k.cu": "#include <v.h>", "inc/v.h": "", "sub/x": ""})
    monkeypatch.chdir("sub")
    assert [outcome.status for outcome in kcache.Cache().warm()] == ["built"]


def test_the_order_of_targets(project, monkeypatch):
    project.write({"k.cu": "", "../config/kcache/config.toml": 'arch = ["75"]'})
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"'})
    assert planned()[0][1] == "sm_75"
    project.write({"kcache.toml": '[[kernel]]\nsource = "k.cu"\narch = "80"'})
    assert planned()[0][1] == "sm_80"
    monkeypatch.setenv("KCACHE_ARCH", "86")
    assert planned()[0][1] == "sm_86"
    assert planned(arch="90")[0][1] == "sm_90"


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ("[[kernels]]", "'kernels'; did you mean 'kernel'"),
        ("[kernel]", r"written \[\[kernel\]\]"),
        (
            "[defaults]\nincludes = []",
            r"\[defaults\]: unknown key 'includes'; did you mean 'include'",
        ),
        ("[[kernel]]\nsorce = 'k.cu'", "kernel 1: unknown key 'sorce'; did you mean 'source'"),
        ("[[kernel]]\nname = 'k'", "'source' is missing"),
        ("[[kernel]]\nsource = '*.cuh'", "matches no file"),
        ("[[kernel]]\nsource = 'k.cu'\noptions = [1]", "'options' must be a list of strings"),
        ("[[kernel]]\nsource = 'k.cu'\nmatrix.N = []", "'matrix.N' must be a list"),
        ("[[kernel]]\nsource = 'k.cu'\ndefines.N = [1]", "several go in 'matrix'"),
        ("[[kernel]]\nsource = 'k.cu'\ndefines.N = 1\nmatrix.N = [1]", "in both"),
        ("[[kernel]]\nsource = 'k.cu'\nemit = 'cubn'", "did you mean 'cubin'"),
        ("[[kernel]]\nsource = 'k.cu'\narch = 'ampere'", "'ampere' is not a target"),
        (
            "[[kernel]]\nsource = 'k.cu'\n" + "".join(f"matrix.M{n} = [0, 1]\n" for n in range(60)),
            "limit of 20,000",
        ),
        ("source = ", "not valid TOML"),
        (b"[[kernel]]\nsource = 'caf\xe9.cu'", "a value that is not UTF-8"),
        ("", "lists no kernels"),
    ],
)
def test_mistakes(project, document, said):
    project.write({"kcache.toml": document, "k.cu": ""})
    with pytest.raises(kcache.UsageError, match=said):
        kcache.Cache().warm(arch="90")


def test_settings_come_from_argument_then_environment_then_file(project, monkeypatch):
    project.write({"../config/kcache/config.toml": 'max_size = "1G"\ntimeout = 5\nlayers = ["l"]'})
    monkeypatch.setenv("KCACHE_TIMEOUT", "2min")
    chosen = settings.load(dir="here")
    assert (chosen.dir, chosen.timeout, chosen.max_size) == (f"{project.root}/here", 120, 1 << 30)
    assert chosen.layers == (f"{project.root.parent}/config/kcache/l",)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("MAX_SIZE", "5"),
        ("FROZEN", "maybe"),
        ("LOG", "loud"),
        ("REMOTE", "ftp://x"),
        ("TIMEOUT", "0"),
    ],
)
def test_a_wrong_setting_is_named(project, variable, value):
    result = project.run("list", env={f"KCACHE_{variable}": value}, status=2)
    assert f"KCACHE_{variable}" in result.stderr
