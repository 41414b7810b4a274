"""Find and store the graphs of Inductor's and AOTAutograd's caches.

A stored graph reaches them as the answer of a remote cache, but the switches for remote caches stay
off. They are part of the keys, so Inductor's own folder would stop hitting.

An autograd graph refers to its forward and backward FX graphs by key alone. So its artifact also
lists their conditions, and only those very graphs are served with it.
"""

import base64
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from kcache.clients.frameworks import artifacts
from kcache.clients.frameworks.adapter import components
from kcache.clients.frameworks.artifacts import Kind
from kcache.clients.frameworks.inductor import folder
from kcache.clients.frameworks.inductor.calls import adapter
from kcache.clients.frameworks.inductor.requests import CPU_KERNEL, Lookup
from kcache.clients.patching import ThreadState
from kcache.ipc import run_state
from kcache.ipc.answer import Answer

# Inductor's lookup in its own folder, if the flag is set, and in a remote cache. It returns the
# graph whose guards hold or None, its pickle, and notes.
Search = Callable[[bool, Any], tuple[Any, Any, Any]]

_PICKLE, _PARTS = "graph.pickle", "parts.json"
_TENSOR = b"_load_from_bytes"  # is in the pickle of every tensor


@dataclass
class _Load:
    """The graphs that one call has found. They count as hits once it has loaded them all."""

    hits: list[Callable[[], None]] = field(default_factory=list)
    lookup: Lookup | None = None  # of the graph that the call is about
    is_refused: bool = False  # its key can't be trusted, not even in Inductor's own folder
    parts: dict[str, Lookup] = field(default_factory=dict)  # of a stored autograd graph, by key


class _Graph(NamedTuple):
    """What an autograd graph's artifact needs to know of an FX graph."""

    key: str
    facts: dict[str, str]
    has_data: bool


class _State(ThreadState):
    load: _Load | None = None
    has_missed = False  # a graph has missed, so the next compile is counted already


state = _State()
# By the id of the key's string, which Inductor passes on unchanged. Equal keys may belong to
# lookups under different conditions, and a key that a program names itself has no lookup.
_awaited: dict[int, Lookup] = {}  # from the making of a key until its lookup
_missed: dict[int, Lookup] = {}  # from a miss until the graph is saved
_graphs: dict[int, _Graph] = {}  # each FX graph that was found or stored
loaded_keys: set[str] = set()  # of the graphs that the program has put into Inductor's folder


def expect(lookup: Lookup) -> None:
    _awaited[id(lookup.request.framework_key)] = lookup


def refuse(key: str) -> None:
    """Have the autograd graph that is being loaded miss, unless the program has supplied it."""
    if state.load and key not in loaded_keys:
        state.load.is_refused = True


@contextmanager
def loading() -> Iterator[Callable[[bool], None]]:
    """Collect the graphs that are found in the block. Yield a function to say if they were used."""
    load = _Load()

    def settle(is_used: bool) -> None:
        with adapter.shielded():
            for count in load.hits if is_used else ():
                count()
            if load.lookup and not is_used:
                _note_miss(load.lookup)

    with state.set(load=load):
        yield settle


def find(key: str, local: bool, search: Search, keep: Callable[[str, bytes], None]) -> Any:
    """Return what `search` gives for the stored graph, or else for Inductor's own folder.

    `keep` writes a graph into that folder, as a compile would have.
    """
    load, lookup = state.load, _awaited.pop(id(key), None)
    is_part = lookup is None
    if load is None or not (lookup := lookup or load.parts.get(key)):
        return search(local and not (load and load.is_refused), None)
    load.lookup = load.lookup or lookup
    with adapter.shielded():
        if key in loaded_keys and (result := search(local, None))[0]:
            return _from_own_folder(load, lookup, result)
        for found in () if lookup.obstacle else _candidates(lookup):
            content = found.entry.files[_PICKLE]
            answer = {"data": base64.b64encode(content)}
            result = search(False, SimpleNamespace(get={key: answer}.get))
            if result[0] and (not found.entry.is_old or _key_suffices(lookup, result)):
                _note_hit(load, lookup, found, result[0], content)
                if local:
                    keep(key, content)
                return result
        if not is_part and _may_use_own_folder(lookup):
            result = search(local, None)
            if result[0] and (lookup.request.kind is Kind.GRAPH or _key_suffices(lookup, result)):
                return _from_own_folder(load, lookup, result)
    return search(False, None)


def _candidates(lookup: Lookup) -> Iterator[Answer]:
    """Yield the stored graphs under the lookup's conditions, then those kept by key alone."""
    key_may_suffice = lookup.is_stock and not lookup.has_attention
    for by_key_alone in (False, True) if key_may_suffice else (False,):
        for has_cpu_kernels in (False, True) if lookup.request.arch != "host" else (True,):
            needs = lookup.conditions(has_cpu_kernels, by_key_alone)
            yield from adapter.cache.candidates(lookup.request, needs)


def _may_use_own_folder(lookup: Lookup) -> bool:
    """Return whether the folder may have the graph. An FX graph names its attention's backend."""
    is_certain = lookup.request.kind is Kind.GRAPH or not lookup.has_attention
    return lookup.is_stock and is_certain and adapter.cache.may_use_own_folder(lookup.request)


def _key_suffices(lookup: Lookup, result: tuple[Any, bytes, Any]) -> bool:
    """Return whether a graph that was kept under its key alone is right for this lookup too.

    It is not if it mutates an input, since the inputs may overlap now. Before PyTorch 2.13, the key
    also lacks the number of threads that C++ kernels are made for.
    """
    graph, content, _ = result
    if lookup.request.kind is Kind.AUTOGRAD:
        return not any(
            x.mutates_data or x.mutates_metadata for x in graph.runtime_metadata.input_info
        )
    lacks_threads = CPU_KERNEL in content and adapter.version.startswith(("2.11.", "2.12."))
    return not (graph.mutated_inputs or lacks_threads)


def _from_own_folder(load: _Load, lookup: Lookup, result: tuple[Any, bytes, Any]) -> Any:
    load.hits.append(lambda: components().reporter.hit_in_own_folder(adapter.client))
    _note_graph(lookup, _TENSOR in result[1])
    return result


def _note_hit(load: _Load, lookup: Lookup, found: Answer, graph: Any, content: bytes) -> None:
    # Loading a graph may compile its C++ kernels again, so that time is not saved.
    started = time.monotonic()
    load.hits.append(lambda: adapter.cache.used(lookup.request, found, time.monotonic() - started))
    if CPU_KERNEL in content and run_state.COMMANDS not in os.environ:
        why = "Inductor compiles them into its own folder"
        run_state.add_event("uncovered", client="CPU kernels", why=why, by_choice=True)
    _note_graph(lookup, found.entry.has_data)
    if lookup.request.kind is Kind.AUTOGRAD:
        for key, facts in _parts_of(graph, found.entry.files):
            request = lookup.request._replace(kind=Kind.GRAPH, framework_key=key)
            load.parts[key] = Lookup(request, facts, is_stock=found.entry.is_old)


def _parts_of(entry: Any, files: Mapping[str, bytes]) -> list[tuple[str, dict[str, str]]]:
    """Return the key and the conditions of each FX graph that an autograd graph refers to."""
    listed = json.loads(files.get(_PARTS, "{}"))
    return [(key, listed.get(key, {})) for key in _keys_in(entry)]


def _keys_in(entry: Any) -> list[str]:
    """Return the keys of an autograd graph's FX graphs. There are none if it holds them itself."""
    parts = (entry.compiled_fw, entry.compiled_bw)
    return [x.fx_graph_cache_info[0] for x in parts if hasattr(x, "fx_graph_cache_info")]


def _note_graph(lookup: Lookup, has_data: bool) -> None:
    """Remember an FX graph, for the autograd graph that may be saved with it."""
    if lookup.request.kind is Kind.GRAPH:
        key = lookup.request.framework_key
        _graphs[id(key)] = _Graph(key, dict(lookup.facts), has_data)


def _note_miss(lookup: Lookup) -> None:
    if lookup.obstacle:
        state.has_missed = True
        adapter.bypassed(lookup.request.name, lookup.obstacle)
        return
    lookup.started = time.monotonic()
    _missed[id(lookup.request.framework_key)] = lookup
    # An autograd graph is saved only once its backward pass has run, which may be never. So its
    # miss counts at that point, or an audit could never pass.
    if lookup.request.kind is Kind.GRAPH:
        state.has_missed = True
        adapter.cache.missed(lookup.request, lookup.conditions(has_cpu_kernels=False))


def put(key: str, graph: Any, content: bytes) -> None:
    """Store a graph that Inductor or AOTAutograd is saving, if its lookup has missed."""
    if not (lookup := _missed.pop(id(key), None)):
        return
    files, needs = {_PICKLE: content}, lookup.conditions(CPU_KERNEL in content)
    seconds, has_data = time.monotonic() - lookup.started, _TENSOR in content
    if lookup.request.kind is Kind.GRAPH:
        constants = graph.constants.values()
        sizes = [each.untyped_storage().nbytes() for each in constants if not each.is_mkldnn]
        has_data &= (
            bool(graph.torchbind_constants)
            or len(sizes) < len(constants)
            or artifacts.is_data(sizes)
        )
        _note_graph(lookup, has_data)
        if not folder.has_sound_kernels(graph):
            return
    else:
        parts = [_graphs.get(id(each)) for each in _keys_in(graph)]
        if None in parts:  # one of them is not stored
            return
        adapter.cache.missed(lookup.request, needs)
        files[_PARTS] = json.dumps({x.key: x.facts for x in parts if x}).encode()
        has_data &= not parts or any(x.has_data for x in parts if x)
        seconds = 0  # most of it was its graphs' time, which is counted with them
    adapter.cache.put(lookup.request, needs, files, seconds, str(graph.guards_expr or ""), has_data)
