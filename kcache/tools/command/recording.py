"""Describe a command that has run as a job that `warm` can build on another machine."""

import os
from dataclasses import replace

from kcache.model.entry import Inputs
from kcache.model.request import Job
from kcache.tools.command import compilers, folders, jobs, recordable
from kcache.tools.command.arguments import Option
from kcache.tools.command.facts import Facts, listed
from kcache.tools.command.folders import Folders


def self_contained(job: Job, inputs: Inputs) -> Job | None:
    """Return the job with the user's files and the variables that its entry's `inputs` list.

    Each absolute path among its options has a number of its own, so that a recording can name each
    by its package. Return None if a recording may not hold the command.
    """
    facts, (_, includes, copies) = Facts(job), inputs
    known, installed = listed(includes), folders.installed(job.compiler.path)
    variables = {name: value[1:] for kind, name, value in known if kind == "variable" and value}
    own = {number: header.name for number, header in enumerate(includes.headers) if header.own}
    is_for_one_machine = any(kind in ("machine", "times") for kind, _, _ in known)
    is_on_a_terminal = "terminal" in variables.get(recordable.STREAMS, "")
    if own.keys() != copies.keys() or is_for_one_machine or is_on_a_terminal:
        return None

    def actual(numbered: str) -> str:
        return os.path.normpath(facts.absolute(facts.folders.actual(numbered)))

    files = {actual(name): copies[number].text for number, name in own.items()}
    originals = tuple(files)
    for kind, name, value in known:
        if kind == "type" and value and facts.folders.holding(path := actual(name)):
            files.setdefault(f"{path}/" if value == "folder" else path, "")
    files = {path: content for path, content in files.items() if not installed.match(path)}
    options, _ = jobs.as_called(job, any_output="output")
    is_nvcc = compilers.is_nvcc(job.compiler.path)
    if not all(recordable.is_recordable(each, is_nvcc) for each in options) or not all(
        recordable.may_be_generated(path) and facts.real(path) == path.removesuffix("/")
        for path in files
    ):
        return None

    # A folder that does not show gets a fixed name, or each run would record a random one anew.
    fixed = {actual(name) for kind, name, _ in known if kind == "folder"}
    read = {header.name.partition("/")[0] for header in includes.headers if not header.own}
    fixed.update(map(facts.folders.actual, read), facts.folders.holding(job.compiler.path))
    names = [*own.values(), *(name for _, name, _ in known if name[:1] != "/")]
    for name in (name for name in names if ".." in name.split("/")):  # which may lead out of one
        fixed |= facts.folders.holding(facts.absolute(facts.folders.actual(name)))
    places = Folders(list(facts.folders.holding(job.context.file) - fixed))
    stand_in = Folders([f"{folders.temporary(facts.variables)}/kcache-source"])

    def placed(path: str) -> str:
        return stand_in.actual(places.numbered(path))

    paths: dict[str, str] = {}

    def numbered(option: Option) -> Option:
        if not (option.is_a_path and option.value[:1] == "/"):
            return option
        return option._replace(value=paths.setdefault(placed(option.value), f"%{len(paths)}"))

    request = replace(job.request, options=tuple(str(numbered(each)) for each in options))
    needs_cwd = facts.folders.holding(facts.cwd) or any(x[0] == "directory" for x in known)
    context = job.context._replace(
        search=tuple(paths), cwd=placed(facts.cwd) if needs_cwd else "/", files=originals
    )
    source = os.path.normpath(job.context.file)
    generated = {placed(path): content for path, content in files.items() if path != source}
    return job._replace(
        request=request, context=context, generated=generated, environment=variables
    )
