"""A new tool is a new folder and a row in `TOOLS`. Nothing else has to change."""

import shutil
import sys
from pathlib import Path

import pytest
from support import is_running, wait_until

import kcache

# Not a compiler, but a complete tool: it takes a binary input and gives two outputs.
PACKER = """
import bz2, subprocess, zlib
from kcache.model.entry import Includes
from kcache.model.request import Compiler, Job, Request
from kcache.tools.base import Parsed, Tool
from kcache.tools.running import Cost, Features, ToolOutput

class Packer(Tool):
    features = Features([90], True, False)
    def identify(self, path): return Compiler("packer", path, "zlib " + zlib.ZLIB_RUNTIME_VERSION)
    def job(self, call):
        request = Request("", (), call.arch, call.emit, binaries=tuple(call.binaries.items()))
        return Job(request, call.context, call.name, call.compiler)
    def parse(self, options): return Parsed((), (), ())
    def is_recordable(self, option): return False
    def cost(self, job): return Cost(0.1)
    def start(self, compiler, scratch): return self
    def run(self, job, run_options):
        if job.name == "stuck":
            subprocess.run(["sh", "-c", "echo $$ > %s/pid; exec sleep 600" % job.context.cwd])
        data = b"".join(content for _, content in job.request.binaries)
        return ToolOutput({"zlib": zlib.compress(data), "bz2": bz2.compress(data)}, Includes())

TOOL = Packer()
"""
CLIENT = """
import bz2, sys, zlib
from kcache.clients.components import Components
from kcache import settings
from kcache import tools
from kcache.model.request import IncludeContext
from kcache.tools.base import Call

packer, components = tools.named("packer"), Components(settings.load())
data = bytes(range(256)) * int(sys.argv[1])
call = Call(packer.identify(""), "packed", "", (), "sm_90", "zlib", binaries={"in": data})
entry, origin, *_ = components.resolver.get(packer.job(call))
assert zlib.decompress(entry.binary) == bz2.decompress(entry.files["bz2"]) == data
assert entry.inputs.request.binaries == (("in", data),)
components.close()
print(origin)
"""


@pytest.fixture(autouse=True)
def a_kcache_with_one_more_folder(project):
    shutil.copytree(Path(kcache.__file__).parent, "kcache")
    project.write({"kcache/tools/packer/tool.py": PACKER, "kcache/tools/packer/__init__.py": ""})
    with open("kcache/tools/__init__.py", "a") as tools:
        tools.write('TOOLS["packer"] = Description("Packer", False)')


def test_a_tool_with_a_binary_input_and_two_outputs(project):
    def origin(size, **env):
        return project.run("-c", CLIENT, size, program=[sys.executable], env=env).stdout.strip()

    assert [origin(1), origin(1), origin(2)] == ["compiler", "store", "compiler"]
    assert (
        project.json("verify")["checked"] == len(project.json("inspect", "packed")["entries"]) == 2
    )
    project.run("export", "bundle")
    project.run("import", "bundle", "--cache-dir=other")
    assert origin(2, KCACHE_DIR="other") == "store"


def test_a_time_limit_stops_a_tools_child_processes_too(project):
    stuck = CLIENT.replace('"packed"', '"stuck"').replace(
        '"zlib",', '"zlib", IncludeContext(cwd=sys.argv[2]),'
    )
    env = {"KCACHE_TIMEOUT": 2}
    result = project.run(
        "-c", stuck, 1, project.root, program=[sys.executable], env=env, status=None
    )
    assert "took over 2 s" in result.stderr
    wait_until(lambda: not is_running(int(Path("pid").read_text())), 5)
