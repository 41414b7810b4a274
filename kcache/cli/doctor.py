import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import typer

from kcache.cli import shared
from kcache.cli.output import Output
from kcache.clients.cupy.installation import INSTALL_HINT, Toolchain, identify, library_of_cupy
from kcache.engine.engine import Pipeline
from kcache.store.index import Index
from kcache.support import driver, settings, units
from kcache.support.errors import KcacheError

_SUPPORTED_CUPY = ("13.6.", "14.0.", "14.1.", "14.2.", "14.3.")


class Finding(NamedTuple):
    subject: str
    status: str  # ok, note or fault
    detail: str
    remedy: str | None = None


def command(
    cache_dir: shared.CacheDir = None, as_json: shared.Json = False, quiet: shared.Quiet = False
) -> None:
    """Check the store, compiler, GPUs and settings."""
    output = Output(as_json, quiet)
    pipeline = shared.open_pipeline(cache_dir)
    findings = [*_store(pipeline), *_sharing(pipeline), *_compiler(pipeline), *_gpus(pipeline)]
    for subject, status, detail, remedy in findings:
        if quiet and status == "fault":
            output.problem(f"{subject}: {detail}; {remedy}")
        output.field(f"{status:<5} {subject}", detail, 15, status)
        if remedy:
            output.field("", f"-> {remedy}", 15)
    chosen = pipeline.settings
    origins = {name: "flag" if o == "argument" else o for name, o in chosen.origins.items()}
    output.line(f"\nSettings (config file: {settings.config_file()})")
    for name, origin in origins.items():
        where = "config file" if origin == settings.config_file() else origin
        output.field(f"  {name}", f"{_shown(name, getattr(chosen, name))} ({where})", 18)
    output.result(
        checks=[finding._asdict() for finding in findings],
        settings={name: {"value": getattr(chosen, name), "from": o} for name, o in origins.items()},
    )
    raise typer.Exit(1 if any(finding.status == "fault" for finding in findings) else 0)


def _shown(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return units.format_duration(value)
    if isinstance(value, int) and name == "max_size":
        return units.format_size(value)
    return (", ".join(value) if isinstance(value, tuple) else str(value)) or "none"


def _store(pipeline: Pipeline) -> Iterator[Finding]:
    store = pipeline.store
    existing = store.base
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    elsewhere = "name another folder with KCACHE_DIR"
    if not os.path.isdir(existing) or not os.access(existing, os.R_OK | os.X_OK):
        yield Finding("store", "fault", f"{existing} is not a readable folder", elsewhere)
        return
    with Index(store) as index:
        index.check()
        totals = index.totals().values()
    entries, size = sum(entries for entries, _ in totals), sum(size for _, size in totals)
    yield Finding(
        "store", "ok", f"{store.root}: {units.count(entries, 'entry')}, {units.format_size(size)}"
    )
    if index.was_corrupt:
        yield Finding("index", "note", "it was corrupt, and was rebuilt", "run `kcache verify`")
    if size > pipeline.settings.max_size:
        yield Finding(
            "size", "note", "the store is over its configured size", "run `kcache prune` from cron"
        )
    if not os.access(existing, os.W_OK):
        remedy = "have its owner run `kcache warm --pin NAME`, or prune may take what you use"
        yield Finding(
            "access", "note", "read-only: misses are not kept, and hits leave no record", remedy
        )
    elif existing == store.base:
        with store.lock("0" * 64, 2) as held:
            if not held:
                yield Finding(
                    "locks",
                    "note",
                    "none here, so processes may repeat a compile",
                    f"mount with flock, or {elsewhere}",
                )
    free = shutil.disk_usage(existing).free
    disk = f"{_file_system(existing)}, {units.format_size(free)} free"
    is_full = free < 16 << 20 and os.access(existing, os.W_OK)
    yield (
        Finding("disk", "fault", disk, "run `kcache prune --max-size`")
        if is_full
        else Finding("disk", "ok", disk)
    )


def _file_system(path: str) -> str:
    with open("/proc/self/mounts", errors="replace") as mounts:
        kinds = {row[1].replace("\\040", " "): row[2] for row in map(str.split, mounts)}
    path = os.path.realpath(path)
    while path not in kinds and path != "/":
        path = os.path.dirname(path)
    return kinds.get(path, "unknown")


def _sharing(pipeline: Pipeline) -> Iterator[Finding]:
    from kcache.store.remote import Remote

    for layer in list(pipeline.stores.values())[1:]:
        if os.access(layer.base, os.R_OK | os.X_OK):
            remedy = "hits in a layer leave no record; its owner should warm it with --pin"
            yield Finding("layer", "ok", layer.root, remedy)
        else:
            yield Finding(
                "layer", "fault", f"{layer.root} is not a readable store", "correct KCACHE_LAYERS"
            )
    if isinstance(remote := pipeline.remote, Remote):
        try:
            remote.check()
            yield Finding("remote", "ok", remote.url)
        except KcacheError as error:
            yield Finding(
                "remote", "fault", str(error), "check KCACHE_REMOTE and the AWS_* variables"
            )


def _compiler(pipeline: Pipeline) -> Iterator[Finding]:
    try:
        toolchain = pipeline.toolchain
        with closing(pipeline.new_pool()) as pool:
            features = pool.features
    except KcacheError as error:
        yield Finding("NVRTC", "fault", str(error).removesuffix(f"; {INSTALL_HINT}"), INSTALL_HINT)
        return
    targets = f"sm_{features.capabilities[0]} to sm_{features.capabilities[-1]}"
    pch = "precompiled headers" if features.has_pch else "no precompiled headers"
    yield Finding(
        "NVRTC",
        "ok",
        f"{toolchain.name}, {targets}, {pch}, {pool.slots} at once: {toolchain.library}",
    )
    if not features.tracks_includes:
        detail = "can't follow this NVRTC's includes, so nothing that it compiles is stored"
        yield Finding("includes", "fault", detail, "use an NVRTC from 12.1 to 13.5")
    runtime = [folder for folder in toolchain.folders if os.path.exists(f"{folder}/vector_types.h")]
    if runtime:
        yield Finding("headers", "ok", runtime[0])
    else:
        yield Finding("headers", "fault", "the CUDA runtime's headers are missing", INSTALL_HINT)
    yield _cupy(toolchain)


def _cupy(toolchain: Toolchain) -> Finding:
    if not (version := toolchain.cupy):
        return Finding("CuPy", "note", "not installed", INSTALL_HINT)
    remedy = f"put {os.path.dirname(toolchain.library)} on LD_LIBRARY_PATH, or upgrade CuPy"
    if not (library := library_of_cupy()):
        return Finding("CuPy", "fault", f"{version} can't load NVRTC", remedy)
    if identify(library) != toolchain.compiler:
        return Finding("CuPy", "fault", f"{version} loads another NVRTC: {library}", remedy)
    if not version.startswith(_SUPPORTED_CUPY):
        return Finding("CuPy", "note", f"{version} is not among 13.6 to 14.3", INSTALL_HINT)
    return Finding("CuPy", "ok", version)


def _gpus(pipeline: Pipeline) -> Iterator[Finding]:
    if not (version := driver.version()):
        yield Finding(
            "driver", "note", "none: kernels can be built here, not run", "name targets with --arch"
        )
        return
    try:
        compiler = pipeline.toolchain.name
    except KcacheError:
        compiler = ""
    major = compiler.removeprefix("NVRTC ").partition(".")[0]
    if major.isdigit() and int(major) > int(version.partition(".")[0]):
        remedy = "upgrade the driver, or install the extra for its CUDA"
        yield Finding(
            "driver", "fault", f"CUDA {version} can't load what {compiler} builds", remedy
        )
    else:
        yield Finding("driver", "ok", f"CUDA {version}")
    gpus = driver.gpus()
    for number, gpu in enumerate(gpus):
        yield Finding(f"GPU {number}", "ok", f"{gpu.name}, sm_{gpu.capability}")
    if not gpus:
        yield Finding("GPU", "note", "none is visible", "check CUDA_VISIBLE_DEVICES, or use --arch")
