"""The rules of the package's layout."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import lightning_pp
from lightning_pp._compat import old_package

PACKAGE = Path(lightning_pp.__file__).parent
NAMED_TUPLE = {"_replace", "_fields"}
# Each may import those before it.
ORDER = [
    *(
        "_compat",
        "errors",
        "batchnorm",
        "schedule",
        "utilities",
        "placeholders",
        "sharding",
        "state",
        "replay",
        "planning",
    ),
    *("microbatch", "data", "distributed", "parameters", "lockstep", "runtime", "options", "checkpoint", "merge"),
    *(
        "trainer.reporting",
        "trainer.coordination",
        "trainer.optimization",
        "trainer.outside",
        "trainer.steps",
        "trainer",
        "strategy",
    ),
    *("tools.verification", "tools", "check"),
]
WITHOUT_LIGHTNING = set(ORDER[ORDER.index("errors") : ORDER.index("options")]) - {"data"}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def part_of(module):
    """Its entry in ORDER."""
    names = module.split(".")[1:]
    return next(part for part in (".".join(names[:2]), names[0]) if part in ORDER)


def imports_of(path):
    """Also those inside functions."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else node.module for name in names)
    return found


def test_private_names_stand_in_compat():
    for path in set(MODULES.values()) - set(PACKAGE.glob("_compat/*.py")):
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
            for name in names - NAMED_TUPLE - {"_compat", "_getframe", "_current_frames", "_exit"}
            if name[0] == "_" and name[1] != "_"
        }
        assert not found, path


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_one_way(part):
    modules = [module for module in MODULES.keys() - {"lightning_pp"} if part_of(module) == part]
    assert modules
    for module in modules:
        imports = imports_of(MODULES[module])
        ours = {part_of(name) for name in imports & MODULES.keys()}
        assert not ours & set(ORDER[ORDER.index(part) + 1 :]), module
        foreign = {"lightning"} if part in WITHOUT_LIGHTNING else set()
        foreign |= {"torch"} if part == "schedule" else set()
        assert not {name.partition(".")[0] for name in imports} & foreign, module


def test_batch_norm_imports_nothing_else_of_the_package():
    imports = set().union(*map(imports_of, PACKAGE.glob("batchnorm/*.py"))) & MODULES.keys()
    others = {name for name in imports if part_of(name) != "batchnorm"}
    assert others == {"lightning_pp._compat.batchnorm_internals"}


def test_the_twins_reach_lightning_only_by_imports_that_are_renamed():
    twinned = {name for name in MODULES if f"{name}.".startswith(tuple(f"{each}." for each in old_package.TWINNED))}
    shared = set().union(*(imports_of(MODULES[name]) for name in twinned)) & MODULES.keys() - twinned
    with_lightning = {
        name
        for name in shared
        if any(each in twinned or each.startswith("lightning.") for each in imports_of(MODULES[name]))
    }
    assert with_lightning == {"lightning_pp.options.validation"}  # for an annotation, and a test of torch's classes
    plain = (n for name in twinned for n in ast.walk(ast.parse(MODULES[name].read_text())) if type(n) is ast.Import)
    assert not [alias.name for node in plain for alias in node.names if alias.name.startswith("lightning")]


def test_no_modules_import_each_other():
    graph = {name: imports_of(path) & MODULES.keys() for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_no_folder_has_more_than_fifteen_modules():
    counts = Counter(path.parent for path in MODULES.values() if path.name != "__init__.py")
    assert max(counts.values()) <= 15, counts.most_common(1)
