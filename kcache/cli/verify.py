from contextlib import closing
from functools import partial
from typing import Annotated

from typer import Option

from kcache.admin.verify import Verifier
from kcache.cli import shared
from kcache.cli.output import Output, one_line
from kcache.clients.library import load_check
from kcache.store.integrity import Fault
from kcache.util import driver, units

_PROBLEM_FIELDS = ("key", "name", "problem", "repaired")


def command(
    repair: Annotated[
        bool, Option("--repair", help="Remove damaged entries, and mend the index.")
    ] = False,
    rebuild: Annotated[
        bool, Option("--rebuild", help="Compile each entry again, and compare the code.")
    ] = False,
    load: Annotated[
        bool, Option("--load", help="Load each entry that fits a GPU here, and find its kernels.")
    ] = False,
    cache_dir: shared.CacheDir = None,
    as_json: shared.Json = False,
    quiet: shared.Quiet = False,
) -> int:
    """Check every entry, pin and index. Exits 1 on a problem."""
    output = Output(as_json, quiet)
    components = shared.assemble(cache_dir)
    stores = components.stores
    load_entry = partial(load_check.load, gpus=driver.gpus()) if load else None
    with closing(components):
        verifier = Verifier(stores, components.service, components.clients, repair)
        result = verifier.run(rebuild, load_entry)
    for fault, key, name, problem, repaired in result.problems:
        subject = " ".join(filter(None, [key and key[:12], name and one_line(name, 40)]))
        outcome = " (removed)" if fault is Fault.DAMAGED_ENTRY else " (repaired)"
        output.problem(f"{subject and subject + ': '}{problem}{outcome if repaired else ''}")
    for name, number in result.short_pins.items():
        lacking = units.count(number, "entry")
        output.problem(f"The pin {name!r} lacks {lacking}; warm, pull or import it again")
    if not stores.own.exists():
        output.line(f"There is no store in {stores.own.root}")
    for reason, number in result.unchecked.items():
        output.line(f"{units.count(number, 'entry')} {reason}")
    layers = [layer.root for layer in stores.layers]
    for layer in layers:
        output.line(f"The layer {layer} was not checked; name it with --cache-dir")
    done = f"Checked {units.count(result.checked, 'entry')}"
    done += f", rebuilt {result.rebuilt}" if rebuild else ""
    done += f", loaded {result.loaded}" if load else ""
    found = len(result.problems) + len(result.short_pins)
    verdict = units.count(found, "problem") if found else "no problems"
    remedy = f", {result.repaired} repaired" if repair else "; run `kcache verify --repair`"
    output.line(f"{done}: {verdict}{remedy if result.problems else ''}")
    output.result(
        checked=result.checked,
        repaired=result.repaired,
        rebuilt=result.rebuilt,
        loaded=result.loaded,
        problems=[{name: getattr(p, name) for name in _PROBLEM_FIELDS} for p in result.problems],
        unchecked=result.unchecked,
        unchecked_layers=layers,
        short_pins=result.short_pins,
    )
    return 1 if result.repaired < found else 0
