"""Describe the lookup of a graph: its request, and the conditions that Inductor's key lacks."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kcache.clients.frameworks import conditions
from kcache.clients.frameworks.artifacts import ArtifactRequest, Conditions, Kind
from kcache.clients.frameworks.inductor import extensions, fingerprint, graph_facts, switches
from kcache.clients.frameworks.inductor.calls import adapter, arch, subject, torch
from kcache.model.request import hashed

CPU_KERNEL = b"cpp_fused"  # starts the name of each

_KEY_PART = re.compile(r"\[(\w+)\] (\w+)")  # a line of a key's explanation: a hash, and of what
_LONGEST_CODE = 1 << 16
# Inductor sets these itself, and checks its libdevice when it loads a graph.
_SET_BY_INDUCTOR = ("TRITON_CACHE_DIR", "TRITON_LIBDEVICE_PATH", "TRITON_PTXAS_PATH")


@dataclass
class Lookup:
    """One graph that Inductor or AOTAutograd looks up, and saves if it misses."""

    request: ArtifactRequest
    facts: Mapping[str, str]  # its conditions, apart from those of the host
    # Whether it has only PyTorch's own operators and passes, and whether it has attention. Results
    # that were kept under the key alone can be right only with the first and without the second.
    is_stock: bool = False
    has_attention: bool = False
    obstacle: str = ""  # why it must be compiled each time, if it must
    started: float = 0  # when it missed

    def conditions(self, has_cpu_kernels: bool, by_key_alone: bool = False) -> Conditions:
        """Return its conditions. C++ has a vector width and a number of threads built in."""
        return partial(
            self._conditions, has_cpu_kernels or self.request.arch == "host", by_key_alone
        )

    def _conditions(self, is_for_this_cpu: bool, by_key_alone: bool) -> dict[str, str]:
        host, more = conditions.of_host_code(), dict(self.facts)
        if is_for_this_cpu:
            chosen = torch().backends.cpu.get_cpu_capability()  # which a variable may lower
            host = conditions.of_cpu_code() | {"instructions": str(chosen)}
            more["threads"] = str(torch().get_num_threads())
        return host if by_key_alone else host | more


def of_a_graph(key: str, lines: Sequence[str], given: Mapping[str, Any]) -> Lookup:
    """Describe the lookup of an FX graph. `given` are the arguments that its key was made from."""
    graph, is_backward = given["gm"], given["fx_kwargs"].get("is_backward")
    operators = graph_facts.foreign_operators(graph)
    plugged_in = extensions.of_inductor(operators)
    passes = fingerprint.of(plugged_in)
    facts = {"nodes": hashed(graph_facts.described_nodes(graph)), "passes": passes or ""}
    request = _request(Kind.GRAPH, key, lines, graph, given["example_inputs"])
    request = request._replace(defines="backward" if is_backward else "")
    lookup = _lookup(request, facts, graph, is_stock=not (operators or plugged_in))
    if passes is None:
        lookup.obstacle = "the program's passes or lowerings read what kcache can't follow"
    return lookup


def of_an_autograd_graph(
    key: str, lines: Sequence[str], given: Mapping[str, Any], compilers: Sequence[object]
) -> Lookup | str:
    """Describe the lookup of AOTAutograd's trace, or return why it must be traced again.

    `compilers` are the functions that would get the traced graphs, and that a hit skips.
    """
    graph, inputs = given.get("gm", given.get("mod")), given["example_inputs"]
    graph = graph if isinstance(graph, torch().fx.GraphModule) else graph.gm
    decompositions = given["config"].decompositions
    if obstacle := graph_facts.obstacle_to_autograd(graph, inputs, decompositions, compilers):
        return obstacle
    facts = {
        "aliasing": hashed(graph_facts.described_aliasing(inputs)),
        "decompositions": hashed(" ".join(sorted(map(str, decompositions or ())))),
    }
    return _lookup(_request(Kind.AUTOGRAD, key, lines, graph, inputs), facts, graph, is_stock=True)


def _lookup(request: ArtifactRequest, facts: dict[str, str], graph: Any, is_stock: bool) -> Lookup:
    read = switches.read() | (_of_triton() if request.arch != "host" else {})
    listed = "\n".join(f"{name}={value}" for name, value in read.items())
    request = request._replace(details={**request.details, "switches": listed})
    facts["switches"] = hashed(listed)
    return Lookup(request, facts, is_stock, graph_facts.has_attention(graph))


def _of_triton() -> dict[str, str]:
    """Return what the Triton kernels in a graph depend on: Triton's variables, and its ptxas."""
    from kcache.tools import library_identity
    from kcache.tools.triton import options, tool

    library = sys.modules.get("triton._C.libtriton")
    names = [*options.VARIABLES, *(library.get_cache_invalidating_env_vars() if library else ())]
    found = {x: os.environ[x] for x in names if x in os.environ and x not in _SET_BY_INDUCTOR}
    for name in tool.PTXAS_VARIABLES:
        path = os.environ.get(name, "")
        if os.path.isfile(path) and not path.startswith(f"{torch().__path__[0]}/"):
            found[name] = hashed(library_identity.fingerprint(path))
    return found


def _request(
    kind: Kind, key: str, lines: Sequence[str], graph: Any, inputs: Sequence[Any]
) -> ArtifactRequest:
    """Return a request. To explain a miss, it has the code and a hash of each part of the key."""
    hashes: dict[str, str] = {}
    for match in filter(None, map(_KEY_PART.match, lines)):
        hashes[match[2]] = hashes.get(match[2], "") + match[1]
    code, (name, function, versions) = str(graph.code).strip(), subject()
    details = {name: hashed(value) for name, value in hashes.items()} | {
        "function": function,
        "signature": "\n".join(f"{x.dtype}{list(x.shape)}" for x in inputs if hasattr(x, "shape")),
        "source": code if len(code) < _LONGEST_CODE else hashed(code),
    }
    about = (name, adapter.version, arch(), "", details, versions)
    return ArtifactRequest(adapter.client, kind, key, *about)
