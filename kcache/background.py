"""The script that runs kcache's background processes: the service, a tool host or the proxy.

    background.py ROLE ADDRESS ARGUMENT PATH...

Given an address, the script binds that socket and then forks, so its parent waits only a moment and
is left with no child. If several copies start at once, only the one that binds the socket runs on.
With an empty address, the script serves the socket that it was given as standard input.
ARGUMENT goes to the role's main function, and each PATH is added to `sys.path`.
"""

import gc
import os
import sys
from _socket import AF_UNIX, SOCK_STREAM, socket
from collections.abc import Callable
from functools import partial


def main(role: str, address: str, argument: str, *paths: str) -> None:
    # Close inherited files. An open pipe would keep its reader waiting after the program has ended.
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
        os.setsid()  # so that closing the terminal does not kill this process before it cleans up
    # These paths go last, so that a user's module can't shadow a standard one.
    sys.path += [path for path in paths if path not in sys.path]
    # Import this very kcache, but any other package from where the starting process would.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    __import__("kcache")
    sys.path.append(sys.path.pop(0))
    gc.disable()  # imports leave no garbage, and the collector takes a tenth of their time
    serve = _entry_point(role)
    gc.freeze()
    gc.enable()
    serve(channel, argument)


def _entry_point(role: str) -> Callable[[socket, str], None]:
    """Return the role's main function, importing only the code that this role runs."""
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
