"""The order of the package's folders, and where private TensorFlow may be touched."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "memory_saving_gradients"
ORDER = [
    {"__init__", "__main__"},
    {"_api"},
    {"_keras"},
    {"_profiler"},
    {"_pipeline"},
    {"_transforms"},
    {"_analysis"},
    {"_options"},
    {"policies"},
    {"_ops"},
    {"_target"},
    {"_tensorflow"},
    {"_mistakes", "_settings", "_report", "_planner"},
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names}
SOURCES = {
    path.relative_to(PACKAGE).with_suffix("").parts: ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def imports(parts):
    """The dotted names that a file imports, with those of the package made absolute."""
    for node in ast.walk(SOURCES[parts]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [PACKAGE.name, *parts[: -node.level]] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*base, node.module, alias.name]))


def test_a_folder_imports_only_those_below_it():
    edges = {
        (parts[0], name.split(".")[1])
        for parts in SOURCES
        for name in imports(parts)
        if name.startswith(f"{PACKAGE.name}.")
    }
    assert {parts[0] for parts in SOURCES} == set(LEVEL) and ("_api", "_pipeline") in edges
    assert not [(a, b) for a, b in edges if a != b and LEVEL[a] >= LEVEL[b]]


def test_nothing_imports_the_top_module_from_below():
    assert not [p for p in SOURCES if p[0] not in ORDER[0] and PACKAGE.name in imports(p)]


def test_the_planner_and_the_reports_import_no_tensorflow():
    lowest = [parts for parts in SOURCES if parts[0] in ORDER[-1]]
    assert not [name for parts in lowest for name in imports(parts) if "tensorflow" in name]


def test_private_modules_are_imported_in_one_folder():
    """Ruff's SLF rule does the same for private attributes."""
    private = re.compile(r"(tensorflow|keras|tf_keras)\.")
    assert {p[0] for p in SOURCES if any(map(private.match, imports(p)))} == {"_tensorflow"}


def test_no_private_name_is_looked_up_with_a_default():
    """A default would hide that TensorFlow has renamed it."""
    lookups = [
        (parts, node.args[1].value)
        for parts, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr")
        if isinstance(node.args[1], ast.Constant)
    ]
    assert lookups and not [found for found in lookups if re.match(r"_[^_]", found[1])]
