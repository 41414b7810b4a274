"""What runs at the start of each Python under `kcache run`, or in an enabled environment.

That may be any Python from 2.7 on, with or without kcache, so this file has no newer syntax. It
imports no kcache module until the program imports CuPy or a framework, unless the run is recorded.
kcache itself imports it under another name, for `watch_imports` and `proxy_command`.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401 - the type comments use it

_PACKAGE = __file__.rsplit("/", 3)[0]

_patched = {}  # type: dict[str, str]  # the client of each module that is to be patched
_announced = set()  # type: set[str]  # the packages whose import a check is told of
_state = {"clients": None, "needs_hook": False}  # type: dict[str, Any]
_finding = set()  # type: set[str]
_uncovered = set()  # type: set[str]


class _AfterImport:
    """An import hook that installs a client as soon as one of its modules has run."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name in _announced:
            _add_event(kind="heard", pid=os.getpid())
        if name in _finding or not (name in _patched or _state["needs_hook"]):
            return None
        _finding.add(name)  # another finder may ask all the others in turn
        try:
            spec = _find(name, path, target, self)
        finally:
            _finding.discard(name)
        if _state["needs_hook"] and spec and _may_load_a_compiler(spec):
            _state["needs_hook"] = False
            _set_up_hook()
        if name in _patched and spec and spec.loader and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                # type: (Any) -> None
                execute(module)
                if module.__name__ == name:  # some loaders serve many modules
                    _install(_patched[name], module)

            spec.loader.exec_module = execute_and_install
        return spec


def watch_imports(imports, clients):
    # type: (str, list[str] | None) -> None
    """Install these clients into the modules that are imported now, or will be.

    `imports` is from `client_table.watched_imports`. If `clients` is None, the setting decides. Do
    nothing if the import hook is there already.
    """
    if any(type(finder).__name__ == _AfterImport.__name__ for finder in sys.meta_path):
        return
    _state["clients"] = clients
    for name, _, client in (word.partition("=") for word in imports.split()):
        if client:
            _patched[name] = client
        else:
            _announced.add(name)
    sys.meta_path.insert(0, _AfterImport())
    if any(name in sys.modules for name in _announced):
        _add_event(kind="heard", pid=os.getpid())
    for name, client in _patched.items():
        if name in sys.modules and client != "cupy":  # `kcache.install` has patched CuPy
            _install(client, sys.modules[name])


def _find(name, path, target, after):
    # type: (str, Any, Any, Any) -> Any
    """Return the module spec that the import finders behind `after` give, or None."""
    finders = sys.meta_path[sys.meta_path.index(after) + 1 :] if after in sys.meta_path else []
    for finder in finders:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path, target)
            if spec:
                return spec
        elif name not in _patched:  # only Python itself knows how to ask a finder that old
            break
    return None


def _install(client, module):
    # type: (str, Any) -> None
    if client[0] == "@":  # a library that is only noticed
        _add_event(kind="imported", folder=client[1:])
        return
    import gc

    was_enabled = gc.isenabled()
    gc.disable()  # imports leave no garbage, and the collector takes a tenth of their time
    try:
        if _state["clients"] is None:
            from kcache import settings

            _state["clients"] = settings.load().enabled_clients
        if client not in _state["clients"]:
            if client != "cupy" or "native" not in _state["clients"]:  # which sees CuPy's compiles
                _leave_uncovered(client, "the clients setting leaves it out", by_choice=True)
            return
        import kcache

        if client == "cupy":
            kcache.install()
        else:
            patches = "kcache.clients.frameworks." + client + ".patches"
            __import__(patches, fromlist=["install"]).install(module)
    except Exception as error:
        is_absent = getattr(error, "name", "") == "kcache"
        problem = sys.executable + " has no kcache; install it there" if is_absent else str(error)
        if client != "cupy":
            if _leave_uncovered(client, problem, by_choice=False):
                sys.stderr.write(
                    "kcache: warning: " + client + " is not covered: " + problem + "\n"
                )
        elif os.environ.get("KCACHE_FROZEN") == "1":
            raise RuntimeError("CuPy can't run frozen: " + problem)  # noqa: B904
        else:
            sys.stderr.write("kcache: warning: " + problem + "; CuPy runs without the drop-in\n")
    finally:
        if was_enabled:
            gc.enable()


def _leave_uncovered(client, why, by_choice):
    # type: (str, str, bool) -> bool
    """Tell `kcache run` that a client is not covered. Return False if that needs no telling."""
    if client in _uncovered or client in os.environ.get("KCACHE_RUN_FOLDERS", "").split():
        return False
    _uncovered.add(client)
    _add_event(kind="uncovered", client=client, why=why, by_choice=by_choice, pid=os.getpid())
    return True


def _add_event(**event):
    # type: (Any) -> None
    """Do what `run_state.add_event` does, since this Python may have no kcache."""
    path, _, name = os.environ.get("KCACHE_RUN_FLAGS", "").partition(" ")
    if not name:
        return
    import json

    line = json.dumps(event).encode() + b"\n"
    try:
        if name in os.readlink(path):
            with open(path, "ab") as log:
                log.write(line)
            return
    except OSError:
        pass
    import _socket

    channel = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    try:
        channel.settimeout(10)
        channel.sendto(name.encode() + line, "\0" + name[: len(name) // 2])
    except OSError:
        pass
    channel.close()


def proxy_command():
    # type: () -> str
    """Return the command with which the C library starts the proxy, one argument a line.

    The program may have set up another Python by then, so it names this interpreter and its whole
    module path. The two empty lines are for the C library to fill in.
    """
    paths = [path for path in map(str, sys.path) if path[:1] == "/" and "\n" not in path]
    start = [sys.executable, "-E", "-P", _PACKAGE + "/background.py", "proxy", "", ""]
    return "\n".join(start + paths)


def _may_load_a_compiler(spec):
    # type: (Any) -> bool
    """Return whether a module could load NVRTC: ctypes, or any package's extension."""
    is_extension = (spec.origin or "").endswith(".so")
    return spec.name == "ctypes" or (is_extension and spec.name not in sys.stdlib_module_names)


def _set_up_hook():
    # type: () -> None
    """In an enabled environment, set the variables that the C library needs, and load it."""
    hook = _PACKAGE + "/lib/" + os.uname().machine + "/hook.so"
    is_python = os.path.basename(sys.executable or "").startswith("python")  # and not, say, uWSGI
    if is_python and os.path.exists(hook) and "\n" not in hook + sys.executable:
        os.environ.update(KCACHE_RUN_HOOK=hook, KCACHE_RUN_SPAWN=proxy_command())
        parent = os.getppid()  # as in `run_state.launcher`
        launcher = str(parent) if parent > 1 else "alone-" + str(os.getpid())
        os.environ.setdefault("KCACHE_RUN_LAUNCHER", launcher)
        _load_hook()


def _load_hook():
    # type: () -> None
    """Load the C library if LD_PRELOAD lacks it, as when a script overwrote that for jemalloc."""
    hook = os.environ.get("KCACHE_RUN_HOOK")
    if hook and "/hook.so" not in os.environ.get("LD_PRELOAD", ""):
        try:
            import _ctypes

            _ctypes.dlopen(hook, _ctypes.RTLD_GLOBAL)
        except (ImportError, OSError):  # this Python is for another machine, or has no ctypes
            pass


def _watch_opened_files():
    # type: () -> None
    """If the run is recorded, note the files that the program reads its kernels from."""
    if os.environ.get("KCACHE_RUN_RECORDING"):
        try:
            from kcache.cache import opened_files

            opened_files.watch()
        except Exception:  # this Python has no kcache
            pass


def start(imports):
    # type: (str) -> None
    """Set this Python up to watch `imports`. Under `kcache run`, its variables say how."""
    clients = os.environ.get("KCACHE_RUN_CLIENTS")
    if sys.version_info >= (3, 4):  # noqa: UP036
        watch_imports(imports, clients.split(",") if clients else None)
    if clients:
        _load_hook()
        _watch_opened_files()
    else:
        _state["needs_hook"] = True
