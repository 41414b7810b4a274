"""The script that runs kcache's background processes: the service, a tool host or the proxy.

    background.py ROLE ADDRESS ARGUMENT PATH...

With an address, it binds that socket and then forks. So whoever started it waits only a moment, and
is left with no child. If several start at once, the one that binds the socket goes on.
"""

import gc
import os
import sys
from _socket import AF_UNIX, SOCK_STREAM, socket
from collections.abc import Callable
from functools import partial


def main(role: str, address: str, argument: str, *paths: str) -> None:
    # A pipe that stayed open here would keep its reader waiting after the program has ended.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    os.chdir("/")
    channel = socket(AF_UNIX, SOCK_STREAM) if address else socket(fileno=0)
    if address:
        try:
            channel.bind(f"\0{address}")
        except OSError:
            return
        channel.listen(4096)
        if os.fork():
            return
        os.setsid()  # so that the end of a terminal does not stop it from cleaning up
    # Last, so that a module of the user's can't pose as a standard one.
    sys.path += [path for path in paths if path not in sys.path]
    gc.disable()  # imports make no garbage, and looking for it takes a tenth of their time
    serve = _entry_point(role)
    gc.freeze()
    gc.enable()
    serve(channel, argument)


def _entry_point(role: str) -> Callable[[socket, str], None]:
    """Import only the code that this role runs."""
    from kcache.ipc.spawn import Role

    if role == Role.SERVICE:
        from kcache.clients import registry
        from kcache.service import main as service

        return partial(service.main, find_profile=registry.find)
    if role == Role.HOST:
        from kcache.service import host

        return host.main
    from kcache.clients.native import proxy

    return proxy.main


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
