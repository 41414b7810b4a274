import os
from typing import Annotated

import typer

from kcache.cli import shared
from kcache.cli.output import Output, one_line
from kcache.support import units


def command(
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Remove damaged entries, and mend the index."),
    ] = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Compile each entry again, and compare the code.")
    ] = False,
    load: Annotated[
        bool,
        typer.Option("--load", help="Load each entry that fits a GPU here, and find its kernels."),
    ] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> None:
    """Check every entry and the index. Exits 1 on a problem."""
    from kcache.admin.verify import Audit
    from kcache.clients.loader import TrialLoader

    output = Output(as_json, quiet)
    pipeline = shared.open_pipeline(cache_dir)
    result = Audit(pipeline, repair, TrialLoader() if load else None).run(rebuild)
    pipeline.close()
    for key, name, problem, repaired in result.problems:
        subject = " ".join(filter(None, [key and key[:12], name and one_line(name, 40)]))
        outcome = " (removed)" if problem.startswith("damaged:") else " (repaired)"
        output.problem(f"{subject and subject + ': '}{problem}{outcome if repaired else ''}")
    for name, number in result.short_pins.items():
        output.line(f"The pin {name!r} lacks {units.count(number, 'entry')}; warm it again")
    if not os.path.isdir(pipeline.store.base):
        output.line(f"There is no store in {pipeline.store.root}")
    for reason, number in result.unchecked.items():
        output.line(f"{units.count(number, 'entry')} {reason}")
    layers = list(pipeline.stores)[1:]
    for layer in layers:
        output.line(f"The layer {layer} was not checked; name it with --cache-dir")
    done = [f"Checked {units.count(result.checked, 'entry')}"]
    done += [f"rebuilt {result.rebuilt}"] * rebuild + [f"loaded {result.loaded}"] * load
    left = len(result.problems) - result.repaired
    verdict = units.count(len(result.problems), "problem") if result.problems else "no problems"
    remedy = f", {result.repaired} repaired" if repair else "; run `kcache verify --repair`"
    output.line(f"{', '.join(done)}: {verdict}{remedy if result.problems else ''}")
    output.result(
        checked=result.checked,
        repaired=result.repaired,
        rebuilt=result.rebuilt,
        loaded=result.loaded,
        problems=[problem._asdict() for problem in result.problems],
        unchecked=result.unchecked,
        unchecked_layers=layers,
        short_pins=result.short_pins,
    )
    raise typer.Exit(1 if left else 0)
