"""Which threads may hold a lease, and when. test_modules.py covers streams and devices."""

import threading
from contextlib import suppress

import pytest
from support import wait_until

import kcache
from kcache.clients.library.leases import DeviceLeases


def admits_another_thread(device_leases, limit=8, exclusive=False):
    admitted = []

    def take():
        with suppress(kcache.KcacheError), device_leases.take(limit, exclusive, 0.05):
            admitted.append(True)

    (thread := threading.Thread(target=take)).start()
    thread.join()
    return bool(admitted)


def test_the_limit_and_exclusive_leases():
    device_leases = DeviceLeases()
    with device_leases.take(8, False, 1):
        assert admits_another_thread(device_leases, limit=2)
        assert not admits_another_thread(device_leases, limit=1)
        assert not admits_another_thread(device_leases, exclusive=True)
    with pytest.raises(ZeroDivisionError), device_leases.take(8, True, 1):
        assert not admits_another_thread(device_leases)
        raise ZeroDivisionError
    assert admits_another_thread(device_leases, exclusive=True)


def test_a_waiting_exclusive_lease_is_not_overtaken():
    device_leases = DeviceLeases()

    def take_exclusive():
        with device_leases.take(8, True, 60):
            pass

    with device_leases.take(8, False, 1):
        (waiter := threading.Thread(target=take_exclusive)).start()
        wait_until(lambda: not admits_another_thread(device_leases))
        with device_leases.take(8, False, 1):  # but a holder may nest
            assert waiter.is_alive()
    waiter.join()


def test_a_thread_is_told_that_it_would_wait_for_itself():
    device_leases = DeviceLeases()
    with (
        device_leases.take(1, False, 1),
        pytest.raises(kcache.UsageError),
        device_leases.take(1, False, 1),
    ):
        pass
