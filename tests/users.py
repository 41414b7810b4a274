"""Act as an ordinary user, in a test that runs as root."""

import ctypes
import os

ALICE, BOB, GROUP = 61001, 61002, 61000


def become(user):
    """Switch this process to a user, as for `preexec_fn`. Do nothing unless it is root's.

    The user keeps the right to read any file, since Python and the tests may be in root's home.
    """
    if os.geteuid():
        return
    libc, read_anything = ctypes.CDLL(None), 2
    set_secure_bits, keep_capabilities_at_setuid, ambient, add = 28, 4, 47, 2
    assert libc.prctl(set_secure_bits, keep_capabilities_at_setuid, 0, 0, 0) == 0
    os.setgroups([])
    os.setgid(GROUP)
    os.setuid(user)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), [1 << read_anything] * 3
    assert libc.capset(header, (ctypes.c_uint32 * 6)(*sets)) == 0
    assert libc.prctl(ambient, add, read_anything, 0, 0) == 0
