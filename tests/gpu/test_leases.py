"""Who may hold a lease when. Streams and devices are in test_gpu.py."""

import threading
from contextlib import suppress

import pytest
from support import wait_until

import kcache
from kcache.clients.library.leases import Slots


def admits_another_thread(slots, limit=8, exclusive=False):
    admitted = []

    def take():
        with suppress(kcache.KcacheError), slots.take(limit, exclusive, 0.05):
            admitted.append(True)

    (thread := threading.Thread(target=take)).start()
    thread.join()
    return bool(admitted)


def test_the_limit_and_exclusive_leases():
    slots = Slots()
    with slots.take(8, False, 1):
        assert admits_another_thread(slots, limit=2)
        assert not admits_another_thread(slots, limit=1)
        assert not admits_another_thread(slots, exclusive=True)
    with pytest.raises(ZeroDivisionError), slots.take(8, True, 1):
        assert not admits_another_thread(slots)
        raise ZeroDivisionError
    assert admits_another_thread(slots, exclusive=True)


def test_a_waiting_exclusive_lease_is_not_overtaken():
    slots = Slots()

    def take_exclusive():
        with slots.take(8, True, 60):
            pass

    with slots.take(8, False, 1):
        (waiter := threading.Thread(target=take_exclusive)).start()
        wait_until(lambda: not admits_another_thread(slots))
        with slots.take(8, False, 1):  # but a holder may nest
            assert waiter.is_alive()
    waiter.join()


def test_a_thread_is_told_that_it_would_wait_for_itself():
    slots = Slots()
    with slots.take(1, False, 1), pytest.raises(kcache.UsageError), slots.take(1, False, 1):
        pass
