"""A call in canonical form: one request for all calls that NVRTC can't tell apart."""

from functools import lru_cache

from kcache.model.request import NO_FOLDER, Job, Request, Site, digest_of
from kcache.tools.line_paths import without_line_path
from kcache.tools.nvrtc import options as nvrtc_options
from kcache.tools.tool import Call
from kcache.util import text
from kcache.util.errors import Cause, Uncacheable, UsageError


def job(call: Call) -> Job:
    name = call.name
    source, line = _source(call.source, name)
    in_memory = sorted((k, text.canonical_string(v, k)) for k, v in call.headers.items())
    if any(key.startswith("/") for key, _ in in_memory):
        problem = "an in-memory header needs a relative name, such as 'config.h'"
        raise Uncacheable(Cause.HEADER_NAME, problem)
    if call.binaries:
        raise UsageError("NVRTC takes no binary input")
    expressions = tuple(sorted(set(call.name_expressions)))
    _check_text(*expressions, *call.headers)
    options, site = _options_and_site(tuple(call.options), call.emit, call.site, bool(in_memory))
    site = site._replace(line=line) if line else site
    if nvrtc_options.is_relocatable(options, call.emit) and not (site.file or site.name):
        # Modules that are linked together need names of their own.
        unique = digest_of(("name", part) for part in (source, *options))[:16]
        site = site._replace(name=f"{NO_FOLDER}/{unique}.cu")
    debug = nvrtc_options.embeds_paths(options)
    paths = (site.file or site.name, site.line, site.cwd, *site.search) if debug else ()
    request = Request(source, options, call.arch, call.emit, expressions, tuple(in_memory), paths)
    return Job(request, site, name, call.compiler, call.hints)


@lru_cache(64)  # a program's kernels mostly have the same ones
def _options_and_site(
    given: tuple[str, ...], emit: str, site: Site, has_headers_in_memory: bool
) -> tuple[tuple[str, ...], Site]:
    options = nvrtc_options.parse(given).options
    _check_text(*options, site.origin, site.cwd, site.line, *site.search)
    if emit == "ltoir":  # which implies this option
        options = tuple(option for option in options if option != nvrtc_options.LTO)
    is_named_below_cwd = site.name.startswith(f"{site.cwd}/")
    uses_cwd = has_headers_in_memory or is_named_below_cwd or nvrtc_options.may_use_cwd(options)
    return options, site if uses_cwd else site._replace(cwd="")


def _check_text(*words: str) -> None:
    for word in words:
        if b"\0" in text.checked(word, repr(word)):
            raise UsageError(f"{word!r} holds a NUL character")


@lru_cache(2)  # so that the cells of a matrix share one copy of their source
def _source(source: str, name: str) -> tuple[str, str]:
    return without_line_path(text.canonical_string(source, name))
