"""The log in which the tracer notes each variable that a compiler looked for."""

from kcache.tools import variables

LOG = b"0x10 EDG_BASE\n0x20 OF_ANOTHER_LIBRARY\n0x10 HOME\n0x11 NEW_SWITCH\n"


def test_it_gives_what_the_compiler_read_and_is_not_harmless(tmp_path):
    (tmp_path / "log").write_bytes(LOG)
    assert variables.logged(tmp_path / "log", range(0x20)) == ("EDG_BASE", "NEW_SWITCH")


def test_one_that_is_cut_inside_a_line_stands_for_every_known_variable(tmp_path):
    for size in (size for size in range(1, len(LOG)) if not LOG[:size].endswith(b"\n")):
        (tmp_path / "log").write_bytes(LOG[:size])
        assert {"EDG_BASE", "NVVM_FLAGS"} <= set(variables.logged(tmp_path / "log", range(0x20)))
