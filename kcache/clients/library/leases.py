"""Share a device among threads: a limited number at a time, each with a stream of its own."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from kcache.clients.library import device as devices
from kcache.util.errors import KcacheError, UsageError


class Lease(NamedTuple):
    """The device and the stream that are current inside a lease."""

    device: int
    stream: Any


class DeviceLeases:
    """One device's leases and idle streams."""

    def __init__(self) -> None:
        self.streams: list[Any] = []
        self._changed = threading.Condition()
        self._holders: Counter[int] = Counter()  # leases by thread
        self._exclusive = False
        self._exclusive_waiting = 0

    @contextmanager
    def take(self, limit: int, exclusive: bool, timeout: float) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            own = self._holders[thread]
            if limit < 1:
                raise UsageError(f"a limit of {limit} leases lets nobody in")
            if own and (exclusive or self._exclusive or own >= limit):
                raise UsageError("this thread would wait for a lease that it holds itself")

            def is_free() -> bool:
                if exclusive:
                    return not self._holders.total()
                # A thread with no lease queues behind exclusive requests, or those would starve.
                blocked = self._exclusive or (self._exclusive_waiting and not own)
                return self._holders.total() < limit and not blocked

            self._exclusive_waiting += exclusive
            try:
                if not self._changed.wait_for(is_free, timeout):
                    raise KcacheError(f"no lease came free in {timeout:g} s")
            finally:
                self._exclusive_waiting -= exclusive
                self._changed.notify_all()
            self._holders[thread] += 1
            self._exclusive = exclusive
        try:
            yield
        finally:
            with self._changed:
                self._holders -= Counter([thread])
                self._exclusive = False
                self._changed.notify_all()


_by_device: dict[int, DeviceLeases] = {}  # devices belong to the process, so their leases do too


@contextmanager
def lease(device: int, limit: int, exclusive: bool, timeout: float) -> Iterator[Lease]:
    device_leases = _by_device.setdefault(device, DeviceLeases())
    with device_leases.take(limit, exclusive, timeout), devices.current(device):
        try:
            stream = device_leases.streams.pop()
        except IndexError:
            stream = devices.cupy().cuda.Stream()
        try:
            with stream:
                yield Lease(device, stream)
        finally:
            try:
                stream.synchronize()
            finally:
                device_leases.streams.append(stream)
