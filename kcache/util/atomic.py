"""Replace one of the user's files in one step, so that a failure leaves the old one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    target = os.path.realpath(path)
    temporary = f"{os.path.dirname(target)}/.kcache-{os.urandom(6).hex()}"
    try:
        with open(temporary, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
