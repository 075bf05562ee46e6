"""The rules of the package's layout."""

import ast
import graphlib
from pathlib import Path

import pytest

import lightning_pp

PACKAGE = Path(lightning_pp.__file__).parent
NAMED_TUPLE = {"_replace", "_fields"}


def test_private_names_stand_in_modules_of_their_own():
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.rglob("*private.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        used = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in used if isinstance(node.value, ast.Name) and node.value.id == "self"}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}  # overrides, which call `super()`
        names = {node.attr for node in used if node.attr not in own}
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                names.update(node.module.split("."), (alias.name for alias in node.names))
        found = {
            name
            for name in names - NAMED_TUPLE - {"_getframe", "_current_frames", "_exit"}
            if name[0] == "_" and name[1] != "_"
        }
        assert not found, path


# Each may import those before it, and the modules at the top of the package.
ORDER = ["batchnorm", "schedule", "partition", "microbatch", "data", "runtime", "plugin", "tools"]
FOREIGN = {
    "schedule": {"lightning", "torch"},
    **{name: {"lightning"} for name in ("batchnorm", "partition", "microbatch", "runtime")},
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    """At the top level of the file."""
    found = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else node.module for name in names)
    return found


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_one_way(package):
    for path in (PACKAGE / package).rglob("*.py"):
        imports = [name.split(".") for name in imports_of(path)]
        ours = {parts[1] for parts in imports if parts[0] == "lightning_pp"}
        assert not ours & set(ORDER[ORDER.index(package) + 1 :]), path
        assert not {parts[0] for parts in imports} & FOREIGN.get(package, set()), path


def test_no_modules_import_each_other():
    graph = {name: imports_of(path) & MODULES.keys() for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()
