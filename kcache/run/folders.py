"""`run --folder` and `run --pin`: record and restore libraries' cache folders around a command."""

import os
import shlex
import shutil
import signal
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

from kcache.cache.lookup import origin_of
from kcache.clients.components import Components
from kcache.folders import aside, libraries, packing, places, restoring
from kcache.folders.libraries import LIBRARIES
from kcache.ipc import run_state
from kcache.ipc.answer import Answer
from kcache.model.entry import Inputs
from kcache.model.reasons import Miss, Reason, Verdict
from kcache.model.request import FOLDER, HOST, content_digest, hashed
from kcache.run.checks import Checks
from kcache.settings import Settings
from kcache.store.files import Address, Store
from kcache.util import blobs, driver, units
from kcache.util.errors import KcacheError, UsageError
from kcache.util.logs import log

_Found = list[tuple[Store, Answer]]  # the entries of one folder


class _InUse(NamedTuple):
    """A restored folder."""

    path: str
    answers: list[Answer]  # its entries, without their files
    kept: list[str]  # the files that stay in place of the release's


class Folders(ExitStack):
    """The folders of one run. Leaving its `with` block gives the user's own files back."""

    def __init__(self, settings: Settings, command: Sequence[str], checks: Checks) -> None:
        super().__init__()
        self.variables: dict[str, str] = {}  # for the command
        self._settings, self._command, self._checks = settings, command, checks
        self._components = Components(settings)
        self._recorded: dict[str, tuple[str, str]] = {}  # the path and the real path, by name
        self._restored: dict[str, _InUse] = {}
        self._before: set[str] = set()  # the files in those, which may lie inside each other
        self._gpu = driver.Gpu("none", 0)

    def __bool__(self) -> bool:
        return bool(self._recorded or self._restored)

    def prepare(self) -> None:
        """Restore the pin's folders, and empty those to record. Raise KcacheError on a failure.

        A folder that can't be restored only gets a warning, unless the run is strict.
        """
        names = list(dict.fromkeys(map(libraries.name_of, self._checks.folders)))
        paths = [self._path_of(name) for name in names if name not in LIBRARIES]
        if any(_holds(one, other) for one in paths for other in paths if one is not other):
            raise UsageError("one --folder is inside another")
        pinned = self._in_the_pin()
        if names or pinned:
            self._gpu = driver.first_gpu_by_a_child() or self._gpu
        for name in sorted(pinned.keys() - names):
            found = self._for_this_machine(name, pinned[name])
            try:
                self._restore(name, found)
            except (KcacheError, OSError) as error:
                self._warn(f"the folder {name} is not restored: {_cause(error)}")
        for path, _, kept in self._restored.values():
            if kept:
                files = f"{units.count(len(kept), 'file')} in {path}, such as {kept[0]},"
                self._warn(f"kept {files} in place of the release's")
        if paths:  # until the command gets them, since one would leave the user's files aside
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for name in names:
            try:
                self._recorded[name] = (path := self._emptied(name), os.path.realpath(path))
            except (KcacheError, OSError) as error:
                raise KcacheError(f"can't record the folder {name}: {_cause(error)}") from None
        in_use = {name: path for name, (path, _) in self._recorded.items()}
        in_use |= {name: each.path for name, each in self._restored.items()}
        for name, path in in_use.items():
            self.variables |= libraries.variables(name, path)
        named = [x for name in in_use if name in LIBRARIES for x in (name, *LIBRARIES[name].holds)]
        if named:
            outer = run_state.paths_in(run_state.FOLDERS)
            self.variables[run_state.FOLDERS] = "\n".join([*outer, *named])

    def _warn(self, problem: str) -> None:
        if self._checks.strict:
            raise KcacheError(f"{problem}, so the command was not started")
        log.warning("%s", problem)

    def _path_of(self, name: str) -> str:
        """Return where a folder that is named by its path lies. Refuse one that is not a cache."""
        path, checks = os.path.abspath(os.path.expanduser(name)), self._checks
        stores = (self._settings.dir, *self._settings.layers)
        needed = (
            ".",
            os.path.expanduser("~"),
            sys.prefix,
            places.root(),
            checks.record,
            checks.report,
        )
        clashes = [each for each in (*stores, *needed) if each and _holds(path, each)]
        if clashes := clashes + [store for store in stores if _holds(store, path)]:
            raise UsageError(
                f"{name} is no cache of its own: it overlaps {os.path.abspath(clashes[0])}"
            )
        return path

    def _in_the_pin(self) -> dict[str, _Found]:
        """Return the entries of each folder in the pin, oldest first."""
        if (pin := self._checks.pin) is None:
            return {}
        stores, found = self._components.stores, defaultdict(list)
        pinned = stores.pin(pin)
        if not pinned.intact:
            self._warn(f"the pin {pin!r} is damaged")
        for key in sorted(key for key in pinned.keys if key.endswith(packing.KEY_ENDING)):
            if each := next(stores.entries(packing.REQUEST.digest, key), None):
                found[each[1].name].append((each[0], Answer(each[1], origin_of(each[0]))))
            else:
                self._warn(f"the folder {key[:12]} of the pin {pin!r} is gone or can't be used")
        return {k: sorted(v, key=lambda x: x[1].entry.built.time) for k, v in found.items()}

    def _for_this_machine(self, name: str, found: _Found) -> _Found:
        """Return the entries for this GPU, or else all. Warn of another GPU or version."""
        gpu = self._gpu.name
        found = [each for each in found if each[1].entry.details.get("GPU") == gpu] or found
        newest, recorded = found[-1][1].entry, f"the folder {name} was recorded"
        if (then := newest.details.get("GPU")) != gpu:
            self._warn(f"{recorded} with the GPU {then}, but here it is {gpu}")
        if newest.compiler != (now := _compiler(name)) and " " in newest.compiler:
            here = now.partition(" ")[2] or "not installed in kcache's Python"
            self._warn(f"{recorded} with {newest.compiler}, but here it is {here}")
        return found

    def _restore(self, name: str, found: _Found) -> None:
        entries = [answer.entry for _, answer in found]
        if name not in LIBRARIES:
            path = self._path_of(name)
        elif chosen := os.environ.get(LIBRARIES[name].variable):
            path = os.path.abspath(os.path.expanduser(chosen))
        else:
            keys = "".join(entry.key for entry in entries)
            path = f"{places.root()}/{name}-{content_digest(keys.encode())[:16]}"
        is_private = os.path.dirname(path) == places.root()
        parts = list(map(packing.Contents, entries))
        files = [store.path(store.builds(Address.of(x.entry))[0]) for store, x in found]
        with places.turn():
            use = self.enter_context(closing(places.Use(path)))
            if use.is_alone:
                aside.recover(path)
            else:
                use.share()
            try:
                if is_private and use.is_alone and self._checks.audit:
                    restoring.remove_others(path, parts)  # which would hide what the release lacks
                present, kept = restoring.restore(path, parts, files, use.is_alone, is_private)
            finally:
                use.share()
        self._before.update(f"{path}/{file}" for file in present)
        self._restored[name] = _InUse(path, [_without_files(x) for _, x in found], kept)

    def _emptied(self, name: str) -> str:
        """Return an empty folder for a library, or else empty the path that `name` is."""
        is_named = name in LIBRARIES
        path = f"{places.root()}/{name}-{os.urandom(8).hex()}" if is_named else self._path_of(name)
        with places.turn():
            if not self.enter_context(closing(places.Use(path))).is_alone:
                raise KcacheError("another run is using it")
        if is_named:
            self.callback(shutil.rmtree, path, ignore_errors=True)
        else:
            self.enter_context(aside.emptied(path))
        return path

    def finish(self, has_succeeded: bool) -> tuple[list[str], list[str]]:
        """Report each restored folder as a hit or a miss, and store the recorded ones.

        Return the failures and the warnings.
        """
        reporter, failures, warnings = self._components.reporter, [], []
        for recording in run_state.paths_in(run_state.RECORDING):
            reporter.record_into(recording)
        for name in LIBRARIES.keys() & {*self._restored, *self._recorded}:
            run_state.add_event("shipped", folder=name)
        for name, (path, answers, _) in self._restored.items():
            reporter.client_started()
            if added := _added(path, self._before):
                said = f"the program added {units.count(len(added), 'file')}, such as {added[0]}"
                reporter.missed_in_a_folder(name, Miss(Reason.NEW, said, cause=said))
            for answer in answers:
                entry = answer.entry
                job = packing.job(name, entry.arch, entry.compiler, dict(entry.details))
                if added:
                    reporter.requested(job, Verdict.COMPILED, key=entry.key)
                else:
                    self._components.resolver.use(job, answer)
            if added and reporter.recordings:
                warnings.append(f"the recording lacks what the program added to the folder {name}")
        for name in self._recorded:
            try:
                if not has_succeeded:
                    log.warning("the folder %s is not recorded, since the command failed", name)
                elif not self._store(name):
                    warnings.append(f"the program wrote nothing to the folder {name}")
            except (KcacheError, OSError) as error:
                failures.append(f"the folder {name} is not recorded: {_cause(error)}")
        return failures, warnings

    def _store(self, name: str) -> bool:
        details = {"GPU": self._gpu.name, "command": hashed(shlex.join(self._command))}
        arch = f"sm_{self._gpu.capability}" if self._gpu.capability else HOST
        job = packing.job(name, arch, _compiler(name), details)
        if not (entry := packing.pack(*self._recorded[name], job)):
            return False
        if problem := self._components.stores.publish(entry):
            raise KcacheError(problem)
        self._components.reporter.client_started()
        self._components.reporter.made(job, entry)
        return True


def _compiler(name: str) -> str:
    """Return a folder's library and its version, as an entry's compiler."""
    return f"{name if name in LIBRARIES else FOLDER} {libraries.version(name)}".rstrip()


def _holds(folder: str, path: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder).rstrip('/')}/")


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return ": ".join(filter(None, [error.filename, error.strerror]))
    return str(error)


def _without_files(answer: Answer) -> Answer:
    """Return an answer that does not keep its entry's bytes in memory while the command runs."""
    inputs = Inputs(packing.REQUEST)
    light = replace(answer.entry, files={}, file=blobs.of(b""), load_inputs=lambda: inputs)
    return answer._replace(entry=light)


def _added(path: str, before: set[str]) -> list[str]:
    """Return the files that are new in a folder. An empty one, such as a lock, does not count."""
    added = []
    for name in restoring.files_in(path):
        if (file := f"{path}/{name}") not in before:
            with suppress(OSError):
                added += [name] * bool(os.lstat(file).st_size)
    return sorted(added)
