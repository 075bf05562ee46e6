"""Find the layers of a module: the submodules that are each placed whole on one stage."""

from collections.abc import Collection, Iterable, Iterator

from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_pp._compat.torch_internals import has_gradient_hooks, is_compiled
from lightning_pp.batchnorm import OrderedSyncBatchNorm

METRICS = (Metric, MetricCollection)
TENSOR_PARALLEL = "has_parallel_style"  # marks the class that such a module has during a run
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_layers(root: nn.Module, opened: Collection[str]) -> dict[str, nn.Module]:
    """Return the layers by path, in order of registration: elements of containers, and modules that hold no container.

    An `opened` layer is replaced by its children, and its own code becomes glue (the Python between layers). If it has
    parameters of its own or no children, it also stays listed, as a place where a chunk can begin.
    """
    layers: dict[str, nn.Module] = {}
    seen: set[nn.Module] = set()

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, module in parent.named_children():
            path = prefix + name
            if module in seen or isinstance(module, METRICS):
                continue
            seen.add(module)
            if path in opened and (list(module.parameters(recurse=False)) or not list(module.children())):
                layers[path] = module
            if path in opened or not _is_layer(module, parent):
                visit(module, path + ".")
            else:
                layers[path] = module

    visit(root, "")
    return layers


def is_sealed(module: nn.Module) -> bool:
    """Return whether the module cannot be opened: its code is compiled, or would communicate again in each replay."""
    return keeps_own_tensors(module) or hasattr(type(module), TENSOR_PARALLEL)


def keeps_own_tensors(module: nn.Module) -> bool:
    return is_compiled(module) or isinstance(module, OrderedSyncBatchNorm)


def openable(root: nn.Module, paths: Iterable[str]) -> set[str]:
    modules = dict(root.named_modules())
    return {path for path in paths if path and not any(is_sealed(modules[p]) for p in lineage(path))}


def holds_compiled(module: nn.Module) -> bool:
    return any(map(is_compiled, module.modules()))


def is_synchronised(module: nn.Module) -> bool:
    """Return whether calling the module communicates with the other replicas."""
    return any(isinstance(part, OrderedSyncBatchNorm) for part in module.modules())


def with_gradient_hooks(root: nn.Module) -> list[str]:
    """Return the names of the modules and parameters that have gradient hooks."""
    return [name for name, part in (*root.named_modules(), *root.named_parameters()) if has_gradient_hooks(part)]


def has_state(module: nn.Module) -> bool:
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())


def lineage(path: str) -> Iterator[str]:
    """Yield the path and its ancestors, nearest first, without the root."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def glue_modules(root: nn.Module, closed: Collection[str]) -> dict[str, nn.Module]:
    """Return the modules that lie in none of the `closed` layers."""
    return {path: module for path, module in root.named_modules() if not any(p in closed for p in lineage(path))}


def _is_layer(module: nn.Module, parent: nn.Module) -> bool:
    if is_sealed(module):
        return True
    if type(module).forward is nn.Module.forward:  # it only holds other modules, as a ModuleList does
        return False
    return isinstance(parent, _CONTAINERS) or not any(
        isinstance(inner, _CONTAINERS) and not isinstance(inner, METRICS) for inner in module.modules()
    )
