import random

import pytest
from support import altered, entry_in

from kcache import tools
from kcache.model import targets
from kcache.model.request import Compiler, IncludeContext, digest_of
from kcache.store.files import decode_foreign
from kcache.tools.base import Call
from kcache.tools.nvrtc import options
from kcache.util import blobs, text, units
from kcache.util.errors import DamagedError, UsageError

BASE = {"source": "int x;\n", "options": ["-DA=1", "-DB=2"], "arch": "sm_90", "emit": "cubin"}


def digest(**changes):
    call = BASE | {"name": "k", "name_expressions": ["f<1>", "f<2>"]} | changes
    return tools.named("nvrtc").job(Call(Compiler("nvrtc", "", ""), **call)).request.digest


@pytest.mark.parametrize(
    "change",
    [
        {"source": "int y;\n"},
        {"source": '#line 2 "a"\nint x;\n'},
        {"options": ["-DA=1", "-DB=3"]},
        {"options": ["-DA=1", "-DB=2", "-UA"]},
        {"options": ["-DA=1", "-DB=2", "--use_fast_math"]},
        {"arch": "sm_90a"},
        {"emit": "ptx"},
        {"name_expressions": ["f<1>"]},
        {"headers": {"a.h": ""}},
    ],
    ids=str,
)
def test_each_input_changes_the_request(change):
    assert digest(**change) != digest()


@pytest.mark.parametrize(
    "change",
    [
        {"source": "\ufeffint x;\r\n"},
        {"source": '#line 1 "/abs/k.cu"\nint x;\n'},
        {"options": ["-D", "B=2", "--define-macro=A"]},
        {"options": [" -DA=1 ", "-D B=2", " -Idir", "--pch"]},
        {"name_expressions": ["f<2>", "f<1>", "f<1>"]},
        {"context": IncludeContext("/a/k.cu", ("/inc",))},
        {"name": "other"},
    ],
    ids=str,
)
def test_spellings_and_places_do_not(change):
    assert digest(**change) == digest()


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("-std=c++14 -G -dc", "-rdc=true --device-debug --std=c++14", True),
        ("-ftz=false -ftz=true", "--ftz=true", True),
        ("-maxrregcount 32 -Xptxas -v", "--ptxas-options=-v --maxrregcount=32", True),
        ("-ftz=wrong -ftz=true", "--ftz=true", False),
        ("-dc -dw", "-dw", False),
        ("--G", "-G", False),
        ("-DX=1 -DX=2", "-DX=2 -DX=1", False),
        ("-DX -UX", "-UX -DX", False),
        ("-include a.h -include b.h", "-include b.h -include a.h", False),
        ("-diag-error=1 -diag-suppress=1", "-diag-suppress=1 -diag-error=1", False),
    ],
)
def test_options_are_equal_only_if_they_mean_the_same(one, other, same):
    assert (options.parse(one.split()) == options.parse(other.split())) == same


def test_canonical_options_are_a_fixed_point():
    rng = random.Random(1)
    words = [
        "-DA",
        "-DB=x y",
        "-UA",
        "-G",
        "-std=c++17",
        "-Xptxas=-O1",
        "--odd",
        "-dc",
        "-dw",
        "-w",
    ]
    for _ in range(500):
        once = options.parse(rng.choices(words, k=rng.randrange(8))).options
        assert options.parse(once).options == once


def test_fields_never_run_together():
    rng = random.Random(2)
    pieces = ["", "a", "b", "ab", "a 1\nb", "\n"]
    lists = {
        tuple((rng.choice("ab"), rng.choice(pieces)) for _ in range(rng.randrange(4)))
        for _ in range(3000)
    }
    assert len(set(map(digest_of, lists))) == len(lists)


def test_canonical_text_is_a_fixed_point_or_is_refused():
    rng = random.Random(3)
    pieces = [b"\r", b"\n", b"a", b"\0", b"\xff\xfe", b"\xe9", b"\xef\xbb\xbf"]
    accepted = 0
    for _ in range(2000):
        try:
            once = text.canonical(b"".join(rng.choices(pieces, k=rng.randrange(7))), "f")
        except UsageError:
            continue
        accepted += 1
        assert text.canonical(once, "f") == once == text.encode(text.decode(once))
    assert accepted > 500


def test_any_damage_to_an_entry_file_is_noticed(project):
    project.with_header()
    key = project.build().key
    data, rng = project.entry_files()[0].read_bytes(), random.Random(4)
    assert altered(decode_foreign(blobs.of(data), key)).file.read() == data
    for at in [*range(60), *rng.sample(range(len(data)), 200)]:
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        for damaged in (flipped, data[:at]):
            with pytest.raises(DamagedError):
                entry_in(damaged)


def test_targets():
    assert targets.parse("80,9.0;sm_90a compute_90 SM_80") == (
        "sm_80",
        "sm_90",
        "sm_90a",
        "compute_90",
    )
    assert targets.parse(["12.0+PTX", "native"]) == ("sm_120", "compute_120", "native")
    for wrong in ("9", "hopper", "sm_", "sm_90x"):
        with pytest.raises(UsageError, match=wrong):
            targets.parse(wrong)
    fitting = [
        t for t in ("sm_80", "sm_89", "sm_80a", "compute_75", "sm_75") if targets.runs_on(t, 86)
    ]
    assert fitting == ["sm_80", "compute_75"]


def test_sizes_and_ages():
    sizes = {"500M": 500 << 20, "1.5 GiB": 3 << 29, "2gb": 2 * 10**9, "10 B": 10, "0": 0}
    assert {spelled: units.parse_size(spelled) for spelled in sizes} == sizes
    ages = {"30d": 30 * 86400, "12h": 43200, "5 min": 300, "2 weeks": 14 * 86400}
    assert {spelled: units.parse_duration(spelled) for spelled in ages} == ages


@pytest.mark.parametrize("spelled", ["5", "1,5G", "-1G", "1e3", "G", "", "nan", "5 X"])
def test_unclear_sizes_are_refused(spelled):
    with pytest.raises(UsageError):
        units.parse_size(spelled)


@pytest.mark.parametrize("spelled", ["30", "5m", "6M", "-1d", "soon"])
def test_unclear_ages_are_refused(spelled):
    with pytest.raises(UsageError):
        units.parse_duration(spelled)
