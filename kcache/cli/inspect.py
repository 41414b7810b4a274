import os
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kcache.admin import advice
from kcache.admin import misses as missed
from kcache.admin.finder import Finder, only_binary
from kcache.admin.missing_builds import MissingBuilds
from kcache.admin.queries import LIST_HINT
from kcache.cli import entries, project, releases, shared
from kcache.cli import misses as shown_misses
from kcache.cli.build import define_options
from kcache.cli.output import Output, one_line, tool_tag
from kcache.clients.components import Components
from kcache.inputs.kernel import Kernel
from kcache.inputs.recording import jsonl
from kcache.model import targets
from kcache.model.reasons import Status
from kcache.store import bundle
from kcache.util import units
from kcache.util.errors import KcacheError, UsageError
from kcache.util.logs import DeploymentWarnings


def command(
    subject: Annotated[
        str | None,
        Argument(
            metavar="[KEY | NAME | FILE | MANIFEST | RECORDING | BUNDLE]",
            hidden=True,
            autocompletion=shared.complete_subject,
        ),
    ] = None,
    misses: Annotated[
        bool, Option("--misses", help="Show what programs have missed, and why.")
    ] = False,
    source: Annotated[bool, Option("--source", help="Print the source as it was built.")] = False,
    log: Annotated[bool, Option("--log", help="Print the compiler's log.")] = False,
    destination: Annotated[
        str | None, Option("-o", "--output", metavar="FILE", help="Write the binary here.")
    ] = None,
    arch: shared.Arch = None,
    define: shared.Define = None,
    include: shared.Include = None,
    option: shared.CompilerOption = None,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Show whether a kernel is fresh, and if not, what changed.

    With no argument or a MANIFEST, it shows what is stale in the project. The start of a KEY will
    do, and so will a part of a NAME. With a header, it shows the kernels that include it. With a
    source FILE, it also says why a build would miss: its latest one as --arch, -D, -I and --option
    change it, or else those of the nearest manifest. With a RECORDING, it lists the kernels by
    package. With a BUNDLE, it checks that, and shows what it holds and who has signed it.
    """
    output, chosen_targets = Output(as_json, quiet), targets.parse(arch or ())
    output.will_write(destination, subject or "")
    components = shared.assemble(cache_dir)
    needs_entry = bool(source or log or destination)
    is_bundle = bool(subject and _is_bundle(subject))
    is_project = subject is None or project.is_project(subject)
    if misses or is_project or is_bundle or jsonl.is_recording(str(subject)):
        if needs_entry or define or include or option:
            raise UsageError("--source, --log, -o, -D, -I and --option are about one kernel")
        if misses:
            return _show_misses(output, components, subject, chosen_targets)
        if is_project:
            return project.show(output, components, subject or ".", chosen_targets)
        if is_bundle:
            return releases.show_bundle(output, str(subject), components.stores.trust)
        return _show_recording(output, components, str(subject), chosen_targets)
    assert subject is not None
    options = [*(option or ()), *define_options(define)]
    changes = Kernel(Path(subject), arch=chosen_targets, include=include or (), options=options)
    found = Finder(components.stores, components.clients).inspect(subject, chosen_targets)
    recorded = missed.find(components.stores, components.clients, subject, chosen_targets)
    # Drop the misses that have no cause and are built by now: they add nothing to their entries.
    recorded = [each for each in recorded if each.miss.cause or each.state is not Status.BUILT]
    if not found and (needs_entry or not recorded):
        what = "was built from" if os.path.isfile(subject) else "has the key, name or file"
        raise KcacheError(f"no entry {what} {subject}; {LIST_HINT}")
    builds = MissingBuilds(components.settings, components.stores, components.clients)
    lacking = builds.find(changes, found[0].entry if found else None)
    if destination:
        output.save(destination, only_binary(found, subject))
    unused = advice.unused(components.stores, found)
    if as_json:
        output.result(
            unused=[each.row.key for each in unused],
            entries=[entries.fields(each, source, log) for each in found],
            misses=[shown_misses.fields(each) for each in (*lacking, *recorded)],
        )
    elif source or log:
        entries.print_texts(output, found, source, log)
    elif not destination:
        for inspection in found:
            entries.print_one(output, inspection)
            output.line()
        entries.print_missing(output, lacking)
        shown_misses.print_by_cause(output, recorded)
        entries.print_unused(output, unused)
    return None


def _is_bundle(subject: str) -> bool:
    """Return whether `subject` is a bundle, or is named like one and so needs a bundle's errors."""
    return bundle.is_bundle(subject) or (subject.endswith(".kcache") and os.path.isfile(subject))


def _show_misses(
    output: Output, components: Components, subject: str | None, arch: Sequence[str]
) -> None:
    found = missed.find(components.stores, components.clients, subject, arch)
    journals = missed.journals(components.stores, subject)
    output.result(entries=[], misses=list(map(shown_misses.fields, found)), journals=journals)
    if output.shows_text:
        shown_misses.print_by_cause(output, found)
    left = sum(each.state is Status.MISSING for each in found)
    buildable = any(each.state is Status.MISSING and not each.kind for each in found)
    summary = f"{units.count(len(found), 'miss')}, {left:,} not built yet" if found else "No misses"
    output.line(f"{summary}; journal: {', '.join(journals) or 'none'}")
    if buildable:
        output.line("`kcache warm --misses` builds them, and so does `kcache warm JOURNAL`")


def _show_recording(output: Output, components: Components, path: str, arch: Sequence[str]) -> None:
    from kcache.admin import recordings

    deployment = DeploymentWarnings()
    cache = (components.stores, components.resolver, components.service)
    kernels = recordings.kernels(
        components.settings, *cache, components.clients, path, arch, deployment
    )
    for package, members in groupby(kernels, lambda kernel: kernel.package):
        group = list(members)
        counts = Counter(kernel.state for kernel in group)
        states = ", ".join(f"{number} {state}" for state, number in counts.items())
        output.line(f"{one_line(package) or 'no package'}: {states}")
        for kernel in group:
            outcome = kernel.outcome
            why = f": {outcome.cause or outcome.reason}" if outcome.reason else ""
            why += " (cached compile error)" if outcome.refused else ""
            label = one_line(outcome.name) + tool_tag(outcome.tool)
            cells = f"{kernel.state:<7} {outcome.key or '':<12.12} {outcome.arch:<6}"
            output.line(f"  {cells} {label}{why}", kernel.state)
    fields = ("name", "key", "arch", "reason", "cause", "refused", "tool")
    output.result(
        kernels=[
            {name: getattr(kernel.outcome, name) for name in fields}
            | {"package": kernel.package or None, "state": kernel.state}
            for kernel in kernels
        ],
        warnings=deployment.messages,
    )
