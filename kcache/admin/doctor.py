"""The checks of `kcache doctor`: the store, layers, remote, compilers, clients and GPUs."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

from kcache import tools
from kcache.admin import client_cache
from kcache.cache.lookup import Stores
from kcache.ipc.client import ServiceClient
from kcache.model.client import Registry
from kcache.model.findings import Finding, Health
from kcache.model.request import COMMAND, DEFAULT_CLIENT, DEFAULT_TOOL, TRITON, Compiler
from kcache.settings import Settings
from kcache.store import health, releases, signing
from kcache.store.files import SHARDS, Store
from kcache.store.index import Index
from kcache.tools.base import Call
from kcache.tools.pch_folder import PchFolder
from kcache.util import driver, filesystem, units
from kcache.util.errors import INSTALL_HINT, InternalError, KcacheError, NoCompilerError, UsageError

OK, NOTE, FAULT = Health
OWNER = "owner"  # the subject of a note that even --quiet prints

_MOVE_HINT = "name another folder with KCACHE_DIR"
_ON_TRUST = "its stored entries are used on trust, if your own headers match"


def examine(
    settings: Settings, stores: Stores, service: ServiceClient, clients: Registry
) -> list[Finding]:
    return [
        *_store(stores.own, settings.max_size),
        *_layers(stores),
        *_trust(stores),
        *_pch_folder(PchFolder.of_user(settings.header_cache_size)),
        *_remote(settings, stores),
        *_compilers(stores, service, clients),
        *clients["frameworks"].findings(),
        *_own_cache(clients, settings.max_size),
        *_gpus(clients),
    ]


def _store(store: Store, max_size: int) -> Iterator[Finding]:
    existing = store.shared
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if not os.path.isdir(existing) or not os.access(existing, os.R_OK | os.X_OK):
        yield Finding("store", FAULT, f"{existing} is not a readable folder", _MOVE_HINT)
        return
    with Index(store) as index:
        index.check()
        entries, size = index.total()
    contents = f"{units.count(entries, 'entry')}, {units.format_size(size)}"
    yield Finding("store", OK, f"{store.root}: {contents}")
    if index.was_corrupt:
        yield Finding("index", NOTE, "it was corrupt, and was rebuilt", "run `kcache verify`")
    if size > max_size:
        detail = "the store is over its configured size"
        yield Finding("size", NOTE, detail, "run `kcache prune` from cron, or set auto_prune")
    if not (is_writable := os.access(existing, os.W_OK)):
        detail = "read-only: misses are not kept, and hits leave no record"
        remedy = "have its owner run `kcache warm --pin NAME`, or prune may take what you use"
        yield Finding("access", NOTE, detail, remedy)
    elif existing == store.shared:
        with store.lock("0" * 64, 2) as held:
            if not held:
                detail = "none here, so processes may repeat a compile"
                yield Finding("locks", NOTE, detail, f"mount with flock, or {_MOVE_HINT}")
    free = shutil.disk_usage(existing).free
    disk = f"{_file_system(existing)}, {units.format_size(free)} free"
    if free < 16 << 20 and is_writable:
        yield Finding("disk", FAULT, disk, "run `kcache prune --max-size`")
    else:
        yield Finding("disk", OK, disk)


def _file_system(path: str) -> str:
    with open("/proc/self/mounts", errors="replace") as mounts:
        kinds = {row[1].replace("\\040", " "): row[2] for row in map(str.split, mounts)}
    path = os.path.realpath(path)
    while path not in kinds and path != "/":
        path = os.path.dirname(path)
    return kinds.get(path, "unknown")


def _layers(stores: Stores) -> Iterator[Finding]:
    for layer in stores.layers:
        if fault := health.layer_fault(layer.root) or _unreadable_part(layer):
            yield Finding("layer", FAULT, fault, "mount it, or correct KCACHE_LAYERS")
        else:
            remedy = "hits in a layer leave no record; its owner should warm it with --pin"
            yield Finding("layer", OK, layer.root, remedy)
    for warning in health.ownership_warnings(stores.by_root):
        yield Finding(OWNER, NOTE, warning)


def _unreadable_part(layer: Store) -> str:
    """Read one file from each of a layer's shards. Return the first error, or ""."""
    try:
        for shard in SHARDS:
            if address := next(layer.scan(shard), None):
                layer.read(address, is_streamed=True)
    except (OSError, KcacheError) as error:
        return f"a part of the layer {layer.root} can't be read: {error}"
    return ""


def _trust(stores: Stores) -> Iterator[Finding]:
    if not stores.trust:
        return
    try:
        trusted = sorted(signing.fingerprint(key)[:16] for key in stores.trust.keys)
    except KcacheError as error:
        yield Finding("keys", FAULT, str(error), "until then, no layer, remote or bundle is used")
        return
    yield Finding("keys", OK, f"trusting {', '.join(trusted)}")
    for layer in (layer for layer in stores.layers if not health.layer_fault(layer.root)):
        if not (trusted_releases := list(filter(stores.trust.accepts, releases.kept_in(layer)))):
            detail = f"{layer.root} has no release that a trusted key has signed"
            yield Finding("layer", FAULT, detail, "pull or import a signed release into it")
        elif unusable := _unusable_files(stores, layer, trusted_releases[0]):
            entries, name = units.count(unusable, "entry"), trusted_releases[0].name
            detail = f"{entries} of the release {name!r} in {layer.root} can't be used"
            yield Finding("layer", FAULT, detail, "pull or import it again")


def _unusable_files(stores: Stores, layer: Store, release: releases.Release) -> int:
    """Return how many of a release's files are gone, damaged or untrusted in the layer."""
    usable = 0
    with suppress(KcacheError):  # its kinds of file are from a later kcache
        for address in release.checksums():
            with suppress(KcacheError, OSError):
                usable += stores.read(layer, address, is_streamed=True) is not None
    return len(release.files) - usable


def _pch_folder(pch_folder: PchFolder) -> Iterator[Finding]:
    if os.path.lexists(pch_folder.folder) and not filesystem.is_private(pch_folder.folder):
        detail = f"{pch_folder.folder} is not yours alone, so no precompiled header is kept"
        yield Finding("kept", NOTE, detail, "remove it, or give it the mode 700")


def _remote(settings: Settings, stores: Stores) -> Iterator[Finding]:
    if settings.has_a_registry:
        from kcache.admin import shipping

        try:
            shipping.connect(settings).names()
            detail = f"{settings.remote}, a registry, which a lookup never asks"
            yield Finding("remote", NOTE, detail, "`kcache pull NAME` fetches a release")
        except KcacheError as error:
            yield Finding("remote", FAULT, str(error), "check KCACHE_REMOTE and Docker's login")
    elif settings.remote:
        from kcache.store.remote import Remote

        try:
            Remote(settings.remote, settings.remote_timeout, stores.trust).check()
            yield Finding("remote", OK, settings.remote)
        except KcacheError as error:
            remedy = "check KCACHE_REMOTE and the AWS_*, GOOGLE_* or AZURE_* variables"
            yield Finding("remote", FAULT, str(error), remedy)


def _compilers(stores: Stores, service: ServiceClient, clients: Registry) -> Iterator[Finding]:
    try:
        for name, (title, *_) in tools.TOOLS.items():
            if name in (TRITON, COMMAND):  # Triton is among the frameworks, and a command has many
                continue
            if not (compiler := clients.profile(name).compiler).missing:
                yield from _compiler(service, compiler, title)
                continue
            problem, _, remedy = compiler.missing.partition("; ")
            if name == DEFAULT_TOOL and (stores.are_empty() or not clients[DEFAULT_CLIENT].version):
                yield Finding(title, FAULT, problem, remedy)
                return
            yield Finding(title, NOTE, f"{problem}; {_ON_TRUST}", remedy)
    except InternalError as error:
        yield Finding("service", FAULT, str(error), "KCACHE_LOG=debug shows what it says")
    except KcacheError as error:
        yield Finding("NVRTC", FAULT, str(error).removesuffix(f"; {INSTALL_HINT}"), INSTALL_HINT)
    else:
        yield from clients[DEFAULT_CLIENT].findings()


def _compiler(service: ServiceClient, compiler: Compiler, title: str) -> Iterator[Finding]:
    """Load one compiler in the service, and yield findings on its features, labelled `title`.

    A compiler that is unusable, or whose includes can't be traced, is a fault if it is NVRTC. For
    the other tools that is only a note, since a program may well not need them.
    """
    severity = FAULT if compiler.tool == DEFAULT_TOOL else NOTE
    try:
        tools.named(compiler.tool).job(Call(compiler, "doctor", "", (), "sm_90", "cubin"))
        features, slots = service.prepare(compiler)
    except (NoCompilerError, UsageError) as error:
        yield Finding(title, severity, str(error), INSTALL_HINT if severity is FAULT else None)
        return
    facts = [compiler.name]
    if numbers := features.capabilities:
        facts.append(f"sm_{numbers[0]} to sm_{numbers[-1]}")
    if compiler.tool == DEFAULT_TOOL:
        facts.append("precompiled headers" if features.has_pch else "no precompiled headers")
        facts.append(f"{slots} at once")
    # Drop any NAME=value assignments in front of the path.
    place = re.sub(r"^([A-Z_]+=\S* |'[A-Z_]+=[^']*' )*", "", compiler.path)
    yield Finding(title, OK, f"{', '.join(facts)}: {place}")
    if not features.tracks_includes:
        detail = f"can't follow this {title}'s includes, so nothing that it compiles is stored"
        yield Finding("includes", severity, detail, tools.TOOLS[compiler.tool].tracing_advice)


def _own_cache(clients: Registry, max_size: int) -> Iterator[Finding]:
    cache = clients[DEFAULT_CLIENT].own_cache()
    files, size = client_cache.totals(cache)
    detail = f"{cache.folder}: {units.count(files, 'file')}, {units.format_size(size)}"
    remedy = "nothing bounds it but `kcache prune --cupy-cache`" if files else None
    yield Finding("CuPy cache", NOTE if size > max_size else OK, detail, remedy)


def _gpus(clients: Registry) -> Iterator[Finding]:
    if not (version := driver.version()):
        detail = "none: kernels can be built here, not run"
        yield Finding("driver", NOTE, detail, "name targets with --arch")
        return
    try:
        compiler = clients.profile(DEFAULT_TOOL).compiler.name
    except KcacheError:
        compiler = ""
    major = compiler.rpartition(" ")[2].partition(".")[0]
    if major.isdigit() and int(major) > int(version.partition(".")[0]):
        remedy = "upgrade the driver, or install the extra for its CUDA"
        yield Finding("driver", FAULT, f"CUDA {version} can't load what {compiler} builds", remedy)
    else:
        yield Finding("driver", OK, f"CUDA {version}")
    gpus = driver.gpus()
    for number, gpu in enumerate(gpus):
        yield Finding(f"GPU {number}", OK, f"{gpu.name}, sm_{gpu.capability}")
    if not gpus:
        yield Finding("GPU", NOTE, "none is visible", "check CUDA_VISIBLE_DEVICES, or use --arch")
