from contextlib import closing

from kcache import settings
from kcache.admin import doctor
from kcache.cli import shared
from kcache.cli.output import Output
from kcache.model.findings import Health
from kcache.model.request import DEFAULT_TOOL
from kcache.run import enabling, self_test
from kcache.util import units
from kcache.util.logs import log


def command(
    cache_dir: shared.CacheDir = None, as_json: shared.Json = False, quiet: shared.Quiet = False
) -> int:
    """Check the store, compiler, GPUs and settings."""
    output = Output(as_json, quiet)
    components = shared.assemble(cache_dir)
    chosen, clients = components.settings, components.clients
    with closing(components):
        findings = doctor.examine(chosen, components.stores, components.service, clients)
    nvrtc = clients.profile_if_installed(DEFAULT_TOOL)
    findings.append(self_test.finding(chosen.enabled_clients, nvrtc.compiler.path if nvrtc else ""))
    findings.append(enabling.finding())
    for subject, status, detail, remedy in findings:
        if quiet and status is Health.FAULT:
            output.problem(f"{subject}: {detail}; {remedy}")
        elif quiet and subject == doctor.OWNER:
            log.warning("%s", detail)
        output.field(f"{status:<5} {subject}", detail, 17, status)
        if remedy:
            output.field("", f"-> {remedy}", 17)
    origins = {name: "flag" if o == "argument" else o for name, o in chosen.origins.items()}
    output.line(f"\nSettings (config file: {settings.config_file() or 'none'})")
    for name, origin in origins.items():
        where = "config file" if origin == settings.config_file() else origin
        output.field(f"  {name}", f"{_shown(name, getattr(chosen, name))} ({where})", 21)
    output.result(
        checks=[finding._asdict() for finding in findings],
        settings={name: {"value": getattr(chosen, name), "from": o} for name, o in origins.items()},
    )
    return 1 if any(finding.status is Health.FAULT for finding in findings) else 0


def _shown(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return units.format_duration(value)
    if isinstance(value, int) and name.endswith("_size"):
        return units.format_size(value)
    return (", ".join(value) if isinstance(value, tuple) else str(value)) or "none"
