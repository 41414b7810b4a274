"""import-linter keeps the packages in layers. This test forbids import cycles within a layer."""

import ast
import graphlib

from support import REPOSITORY


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{name.name}", node.module) for name in node.names)


def test_no_modules_import_each_other():
    paths = {
        ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (REPOSITORY / "kcache").rglob("*.py")
    }
    del paths["kcache"]  # which names the public classes only for type checkers
    graph = {
        module: {inner if inner in paths else outer for inner, outer in imported_by(path)}
        for module, path in paths.items()
    }
    assert "kcache.cache.lookup" in graph["kcache.cache.resolver"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError
