"""`run --pin`: put a release's folders in place, and report each as a hit or a miss."""

import os
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import NamedTuple

from kcache.cache.lookup import origin_of
from kcache.clients.components import Components
from kcache.folders import aside, libraries, packing, places, restoring
from kcache.folders.libraries import LIBRARIES
from kcache.ipc.answer import Answer
from kcache.model.entry import Entry, Inputs
from kcache.model.reasons import Miss, Reason, Verdict
from kcache.model.request import content_digest
from kcache.run.checks import Checks
from kcache.store.files import Address, Store
from kcache.util import blobs, units
from kcache.util.errors import KcacheError, described
from kcache.util.logs import log


class Pinned(NamedTuple):
    """One of a folder's entries."""

    store: Store
    entry: Entry


class RestoredFolders:
    """The folders of a run's pin. A problem with one is a warning, unless the run is strict."""

    def __init__(self, components: Components, checks: Checks, at_end: ExitStack) -> None:
        self.paths: dict[str, str] = {}  # by name
        self._components, self._checks, self._at_end = components, checks, at_end
        self._answers: dict[str, list[Answer]] = {}
        self._before: set[str] = set()  # the files of all the folders, which may overlap

    def find(self, pin: str) -> dict[str, list[Pinned]]:
        """Return the entries of each folder in a pin, oldest first."""
        stores, found = self._components.stores, defaultdict(list)
        if not (pinned := stores.pin(pin)).intact:
            self._warn(f"the pin {pin!r} is damaged")
        for key in sorted(key for key in pinned.keys if key.endswith(packing.KEY_ENDING)):
            if each := next(stores.entries(packing.REQUEST.digest, key), None):
                found[each[1].name].append(Pinned(*each))
            else:
                self._warn(f"the folder {key[:12]} of the pin {pin!r} is gone or can't be used")
        return {k: sorted(v, key=lambda x: x.entry.built.time) for k, v in found.items()}

    def restore(self, name: str, found: list[Pinned], gpu: str) -> None:
        """Restore a folder from its entries for the model `gpu`, or else from all of them."""
        found = [each for each in found if each.entry.details.get("GPU") == gpu] or found
        newest, recorded = found[-1].entry, f"the folder {name} was recorded"
        if (then := newest.details.get("GPU")) != gpu:
            self._warn(f"{recorded} with the GPU {then}, but here it is {gpu}")
        if newest.compiler != (now := libraries.identity(name)) and " " in newest.compiler:
            here = now.partition(" ")[2] or "not installed in kcache's Python"
            self._warn(f"{recorded} with {newest.compiler}, but here it is {here}")
        try:
            present, kept = self._put_in_place(path := self._path_of(name, found), found)
        except (KcacheError, OSError) as error:
            self._warn(f"the folder {name} is not restored: {described(error)}")
            return
        if kept:
            files = f"{units.count(len(kept), 'file')} in {path}, such as {kept[0]},"
            self._warn(f"kept {files} in place of the release's")
        self.paths[name], self._answers[name] = path, list(map(_without_files, found))
        self._before.update(f"{path}/{file}" for file in present)

    def _warn(self, problem: str) -> None:
        if self._checks.strict:
            raise KcacheError(f"{problem}, so the command was not started")
        log.warning("%s", problem)

    def _path_of(self, name: str, found: list[Pinned]) -> str:
        if name not in LIBRARIES:
            checks = self._checks
            return places.of_path(name, self._components.settings, checks.record, checks.report)
        if chosen := os.environ.get(LIBRARIES[name].variable):
            return os.path.abspath(os.path.expanduser(chosen))
        keys = "".join(each.entry.key for each in found)
        return f"{places.root()}/{name}-{content_digest(keys.encode())[:16]}"

    def _put_in_place(self, path: str, found: list[Pinned]) -> restoring.Restored:
        is_private = os.path.dirname(path) == places.root()
        parts = [packing.Contents(each.entry) for each in found]
        files = [store.path(store.builds(Address.of(entry))[0]) for store, entry in found]
        with places.turn():
            use = self._at_end.enter_context(closing(places.Use(path)))
            if use.is_alone:
                aside.recover(path)
            else:
                use.share()
            try:
                if is_private and use.is_alone and self._checks.audit:
                    restoring.remove_others(path, parts)  # which would hide what the release lacks
                return restoring.restore(path, parts, files, use.is_alone, is_private)
            finally:
                use.share()

    def report(self) -> list[str]:
        """Count and record each folder, now that the command has ended. Return any warnings."""
        reporter, warnings = self._components.reporter, []
        for name, path in self.paths.items():
            reporter.client_started()
            if added := self._added_to(path):
                said = f"the program added {units.count(len(added), 'file')}, such as {min(added)}"
                reporter.missed_in_a_folder(name, Miss(Reason.NEW, said, cause=said))
            for answer in self._answers[name]:
                entry = answer.entry
                job = packing.job(name, entry.arch, entry.compiler, dict(entry.details))
                if added:
                    reporter.requested(job, Verdict.COMPILED, key=entry.key)
                else:
                    self._components.resolver.use(job, answer)
            if added and reporter.recordings:
                warnings.append(f"the recording lacks what the program added to the folder {name}")
        return warnings

    def _added_to(self, path: str) -> list[str]:
        """Return a folder's new files. An empty one, such as a lock, does not count."""
        added = []
        for name in restoring.files_in(path):
            if (file := f"{path}/{name}") not in self._before:
                with suppress(OSError):
                    if os.lstat(file).st_size:
                        added.append(name)
        return added


def _without_files(pinned: Pinned) -> Answer:
    """Return an answer that does not keep its entry's bytes in memory while the command runs."""
    inputs = Inputs(packing.REQUEST)
    light = replace(pinned.entry, files={}, file=blobs.of(b""), load_inputs=lambda: inputs)
    return Answer(light, origin_of(pinned.store))
