"""Show releases, for `list --remote`, `list --pin` and `inspect BUNDLE`."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from kcache.admin.shipping import Contents, Signer, connect
from kcache.cli.output import Output, one_line
from kcache.clients.components import Components
from kcache.model.entry import Entry
from kcache.store import bundle
from kcache.store.signing import Trust
from kcache.util import units
from kcache.util.errors import DamagedError, KcacheError

_TRUST = {True: "trusted", False: "not trusted", None: "not checked: trusted_keys is not set"}


def fields(name: str | None, contents: Contents, signer: Signer) -> dict[str, Any]:
    return {"name": name, **contents._asdict(), **signer._asdict()}


def print_summary(output: Output, name: str | None, contents: Contents, signer: Signer) -> None:
    output.field("release", "none" if name is None else one_line(name))
    for label, counts in contents._asdict().items():
        output.field(label, ", ".join(f"{k}: {n:,}" for k, n in sorted(counts.items())))
    output.field("signer", _signed_by(signer))


def _signed_by(signer: Signer) -> str:
    return f"{signer.signer[:16]} ({_TRUST[signer.trusted]})" if signer.signer else "none"


def show_remote(output: Output, components: Components, pattern: str, limit: int | None) -> None:
    """Print the remote's releases whose names hold `pattern`, or match it as a glob."""
    transfer = connect(components.settings)
    listed: list[dict[str, Any]] = []
    names = [x for x in transfer.names() if pattern.lower() in x.lower() or fnmatchcase(x, pattern)]
    names.sort(key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))  # v9 before v10
    room = max([4, *(len(one_line(name, 40)) for name in names)])
    for release in islice(transfer.releases(names), limit):
        if not listed:
            output.line(f"{'NAME':<{room}} {'ENTRIES':>8} {'SIZE':>9} SIGNER")
        signer, size = Signer.of(release, components.stores.trust), transfer.size(release)
        cells = f"{len(release.files):>8,} {units.format_size(size):>9} {_signed_by(signer)}"
        output.line(f"{one_line(release.name, 40):<{room}} {cells}")
        counts = {"entries": len(release.files), "bytes": size}
        listed.append({"name": release.name, **counts, **signer._asdict()})
    output.line(f"{units.count(len(listed), 'release')} in {transfer.url}")
    output.result(releases=listed)


def show_bundle(output: Output, path: str, trust: Trust) -> None:
    """Check a whole bundle, then print its entries and a summary, or raise KcacheError."""
    listed: list[dict[str, Any]] = []

    def noted(content: bundle.Bundle) -> Iterator[Entry]:
        for file in content.files:
            plain = {k: getattr(file, k) for k in ("key", "name", "defines", "arch", "emit")}
            client = file.built.context.client
            listed.append(
                plain | {"size": file.file.size, "compiler": file.compiler, "client": client}
            )
            yield file

    try:
        with open(path, "rb") as stream:
            content = bundle.read(stream)
            contents = Contents.of(noted(content))
    except DamagedError as error:
        raise KcacheError(f"{path} can't be imported: {error}") from None
    listed.sort(key=lambda entry: (entry["name"], entry["defines"], entry["arch"]))
    for entry in listed:
        label, size = (
            one_line(f"{entry['name']} {entry['defines']}"),
            units.format_size(entry["size"]),
        )
        output.line(f"{entry['key'][:12]} {entry['arch']:<11} {size:>9} {label.rstrip()}")
    summary = (content.release.name if content.release else None, contents)
    signer = Signer.of(content.release, trust)
    print_summary(output, *summary, signer)
    output.result(entries=listed, release=fields(*summary, signer))
