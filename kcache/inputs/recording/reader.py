"""A recording's lines as recipes for this machine, and whether they are out of date here."""

import binascii
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from kcache.inputs import source_versions
from kcache.inputs.kernel import DEFAULT_TOOL, Recipe
from kcache.inputs.recording import portable, records
from kcache.inputs.recording.records import Line
from kcache.model.client import FindProfile, Profile
from kcache.model.reasons import Verdict
from kcache.model.request import NO_FOLDER, Site, Stamp
from kcache.tools import tool
from kcache.util import text, units
from kcache.util.errors import UsageError
from kcache.util.logs import Gaps

_CLIENT = "CuPy"
_NOT_INSTALLED = "that is not installed here; install it, or warm where it is"


def recipes(lines: list[Line], path: str, find_profile: FindProfile, gaps: Gaps) -> list[Recipe]:
    reader, is_own_journal = LineReader(path), path.endswith(portable.JOURNAL_ENDING)
    made = [(line, reader.recipe(line)) for line in lines if "source" in line]
    for name in sorted(reader.missing_packages):
        gaps.warn(f"{path} needs {name}, which is not installed here; -I can stand in")
    if left := [line.get("name") for line in lines if "why" in line and "source" not in line]:
        gaps.warn(
            f"{path} has {units.count(len(left), 'kernel')} that `warm` can't build, such as"
            f" {left[0]}; `kcache inspect --misses` says why"
        )
    if not made:
        return []
    # A library that is known only by its file's name may not be the one that the program loads.
    for release, tool_name, library in sorted(
        {(x["release"], r.tool, r.site.library) for x, r in made if "release" in x}
    ):
        if (here := find_profile(tool_name, library).compiler).identity and here.name != release:
            gaps.warn(
                f"{path} was recorded with {release}, but {here.path} is {here.name};"
                " put the program's own on LD_LIBRARY_PATH"
            )
    versions = _Versions(reader, lines, find_profile(DEFAULT_TOOL, ""))
    stamped = [versions.stamped(line, recipe) for line, recipe in made]
    if is_own_journal:  # where no program will ask for what an older version missed
        return [recipe for recipe in stamped if not recipe.outdated]
    again = (
        f"; record it again, with `kcache run --record {shlex.quote(path)} -- COMMAND`."
        " Delete it first to drop the old kernels."
    )
    is_journal = all("time" in line for line, _ in made)
    for problem, number in versions.problems.items():
        remedy = "" if is_journal or problem.endswith(_NOT_INSTALLED) else again
        gaps.warn(f"{path} has {units.count(number, 'kernel')} {problem}{remedy}")
    return stamped


class LineReader:
    """Reads the lines of the file at `path`."""

    def __init__(self, path: str) -> None:
        self.missing_packages: set[str] = set()
        self._path = path
        self._decoded = cache(portable.decode)

    def recipe(self, line: Line, home: str = "") -> Recipe:
        name, home = line.get("name", "kernel"), home or portable.home(line, self._path)

        def place(recorded: str) -> str:
            found = recorded and self._decoded(recorded, home)
            if found is None:
                self.missing_packages.add(recorded.partition("/")[0])
            return found or ""

        try:
            options = _options(line)
            binaries = {k: binascii.a2b_base64(v) for k, v in line.get("binaries", {}).items()}
        except (UsageError, ValueError) as error:
            raise UsageError(f"{self._path}: {name}: {error}") from None
        parts = tuple(
            (key, self.recipe({"name": name} | part, home), part.get("output", ""))
            for key, part in line.get("parts", {}).items()
        )
        search = tuple(map(place, line.get("include", [])))
        file, cwd, line_path = (place(line.get(key, "")) for key in ("file", "cwd", "line"))
        program, verdict = line.get("program", ""), records.verdict(line)
        if verdict is Verdict.COMPILED and self._path.endswith(portable.JOURNAL_ENDING):
            verdict = Verdict.UNTRIED  # its headers may have moved on, and nobody chose to list it
        if verdict is Verdict.UNTRIED and not all(map(os.path.isdir, search)):
            verdict = Verdict.COMPILED  # a refusal would be this machine's doing
        site = Site(
            file,
            tuple(filter(None, search)),
            (),
            cwd or home,
            re.sub('["\n]', "", line_path or line.get("line_name", "")),
            place(program) if "/" in program else program and f"{NO_FOLDER}/{program}",
            client=line.get("client", ""),
            library=line.get("library", ""),
            spelled_from=place(line.get("spelled_from", "")),
        )
        spellings = [(place(meant), given) for given, meant in line.get("spelled", {}).items()]
        return Recipe(
            line["source"],
            _with_spellings(site, spellings),
            name,
            options,
            tuple(line.get("name_expressions", [])),
            line.get("headers", {}),
            line.get("emit"),
            default_options=False,  # they were recorded with the rest
            default_folders=line.get("cupy_headers", False),
            own_target=line.get("arch", ""),
            tool=line.get("tool", DEFAULT_TOOL),
            verdict=verdict,
            binaries=binaries,
            parts=parts,
            asked_for=line.get("target", ""),
            package=next(iter(line.get("packages", ())), name.partition("@")[2].partition(".")[0]),
        )

    def files(self, line: Line) -> Iterator[tuple[str, str]]:
        """The path here and the recorded hash of each source file that it names."""
        for recorded, digest in line.get("hashes", {}).items():
            if path := self._decoded(recorded, portable.home(line, self._path)):
                yield path, digest


def _with_spellings(site: Site, spellings: list[tuple[str, str]]) -> Site:
    """Return the site with its relative paths as the program wrote them, and its name as given."""
    inner = (pair for pair in spellings if ".." not in pair[1])
    starts = (path.removesuffix(text.absolute(given, "/").rstrip("/")) for path, given in inner)
    spelled_from = site.spelled_from or next(starts, site.cwd if spellings else "")
    if site.client and site.name and site.name not in dict(spellings):
        # Release 0.2.0 recorded only `line_name`, and a name outside the project has no place.
        is_its_name = os.path.basename(site.line) == os.path.basename(site.name)
        is_relative = is_its_name and not site.line.startswith("/")
        site = site._replace(line=site.name) if is_its_name and not is_relative else site
        spellings = [*spellings, (site.name, site.line if is_relative else site.name)]
    return site._replace(spellings=tuple(sorted(spellings)), spelled_from=spelled_from)


def _options(line: Line) -> tuple[str, ...]:
    its_tool = tool.named(line.get("tool", DEFAULT_TOOL))
    parsed = its_tool.parse(line.get("options", []))
    for option in parsed.options:
        if not its_tool.is_recordable(option):
            problem = "which could write files or run programs"
            raise UsageError(f"a recording may not pass {option}, {problem}")
    if parsed.folders or parsed.targets:
        raise UsageError("a recording's options name no folder and no target")
    return parsed.options


class _Versions:
    """A package or a file is up to date if a program was recorded with it as it is here.

    A journal's line speaks only for itself, since the program may have ended at that miss.
    """

    def __init__(self, reader: LineReader, lines: list[Line], profile: Profile) -> None:
        self.problems: Counter[str] = Counter()  # how many kernels have each
        self._reader = reader
        self._profile = profile
        self._package, self._file = (
            cache(source_versions.of_installed),
            cache(source_versions.of_file),
        )
        self._recorded: dict[str, set[str]] = defaultdict(set)
        for line in lines:
            if not records.is_from_a_journal(line):
                for subject, version in self._versions(line).items():
                    self._recorded[subject].add(version)

    def _versions(self, line: Line) -> dict[str, str]:
        client = {_CLIENT: line["cupy"]} if "cupy" in line else {}
        return {**client, **line.get("packages", {}), **dict(self._reader.files(line))}

    def stamped(self, line: Line, recipe: Recipe) -> Recipe:
        found, outdated, own = [], "", self._versions(line)
        is_generated = recipe.source.startswith(self._profile.hints.generated_start)
        for subject, here in self._subjects(line):
            recorded = self._recorded[subject] | ({own[subject]} if subject in own else set())
            if here and (here.version in recorded or not recorded):
                found += [here] * (subject != _CLIENT or is_generated)
            elif recorded:
                self.problems[problem := _problem(subject, recorded, here)] += 1
                if here:
                    found.append(here._replace(version=own.get(subject) or max(recorded)))
                    outdated = outdated or problem
        return replace(recipe, site=recipe.site._replace(stamps=tuple(found)), outdated=outdated)

    def _subjects(self, line: Line) -> Iterator[tuple[str, Stamp | None]]:
        """What its source came from, each with its stamp here."""
        yield from ((name, self._package(name)) for name in line.get("packages", ()))
        if "client" not in line:
            yield _CLIENT, next(iter(self._profile.stamps), None)
        for path, _ in self._reader.files(line):
            if here := self._file(path):  # an image may well be built without the sources
                yield path, here


def _problem(subject: str, recorded: set[str], here: Stamp | None) -> str:
    if here and here.kind == "file":
        return f"recorded before {subject} changed"
    now = f"this is {subject} {here.version}" if here else _NOT_INSTALLED
    return f"recorded with {subject} {', '.join(sorted(recorded))}, but {now}"
