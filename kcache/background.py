"""Where the service, its tool hosts and the desk start. It is run as a script.

    boot.py MODULE ADDRESS ARGUMENT PATH...

With an address it first claims that socket and then forks, so that whoever started it has only a
moment to wait, and is left with no child. Of several that start at once, one gets the socket.
"""

import gc
import os
import sys
from _socket import AF_UNIX, SOCK_STREAM, socket


def main(module: str, address: str, argument: str, *paths: str) -> None:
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
    loaded = __import__(module, fromlist=["main"])
    gc.freeze()
    gc.enable()
    loaded.main(channel, argument)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
