"""Find what a training step may read besides its batch: the module, the user's other objects, and globals."""

import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.torch_internals import BUFFERS, MODULE_INTERNALS, PARAMETERS, SUBMODULES
from lightning_pp.state import cells
from lightning_pp.state.cells import Reach
from lightning_pp.state.snapshots import ATOMS
from lightning_pp.utilities.call_sites import is_users_module
from lightning_pp.utilities.layers import METRICS, lineage
from lightning_pp.utilities.trees import named_tensors

THE_BATCH = "the batch"
ALWAYS = "always"  # stands for the reads that are not recorded, as of layers and their weights
_ALL_BUFFERS = ("self.buffers", "self.named_buffers", "self.get_buffer", "self.state_dict", f"self.{BUFFERS}")
_OPTIMIZERS = ("self.optimizers", "self.lr_schedulers", "trainer.optimizers", "trainer.lr_scheduler_configs")
_TRAINERS_OWN = ("callbacks", "datamodule", "profiler")  # these may be the user's objects, and change with each batch
_IN_A_LOADER = ("dataset", "sampler", "batch_sampler", "collate_fn")
_DATA_DEPTH, _FEW = 4, 32  # enough for a subset's dataset, its composed transform, and each of its few parts


class Part(NamedTuple):
    name: str
    content: Any  # a tensor or a cell
    reads: tuple[str, ...]  # any of these reaches it. For an object's attributes, "{}" stands for the changed one.
    is_metric: bool = False


def parts_of_module(root: nn.Module) -> Iterator[Part]:
    modules = dict(root.named_modules(remove_duplicate=False))
    yield Part("`training` or `requires_grad`", cells.Flags(list(modules.values()), list(root.parameters())), (ALWAYS,))
    for path, module in modules.items():
        is_metric = any(isinstance(modules[owner], METRICS) for owner in lineage(path))
        reads = (f"self.{path.partition('.')[0]}" if is_metric else ALWAYS,)
        name, space = f"self.{path}".rstrip("."), vars(module)
        if path:
            yield Part(f"{name}.{{}}", space, reads, is_metric)
            for key, value in _attributes_in(space):
                yield from parts_below(f"{name}.{key}", value, reads)
        for kind, registered in ((key, space[key]) for key in MODULE_INTERNALS if isinstance(space.get(key), dict)):
            is_by_name = kind == BUFFERS and not path
            if registered:
                yield Part(f"{name}.{{}}", registered, ("self.{}", *_ALL_BUFFERS) if is_by_name else reads)
            for key, tensor in registered.items() if kind in (PARAMETERS, BUFFERS) else ():
                if tensor is not None:
                    yield Part(f"{name}.{key}", tensor, (f"self.{key}", *_ALL_BUFFERS) if is_by_name else reads)


def parts_of_owners(owners: Iterable[tuple[str, Any]], root: nn.Module, made: Container[str] | None) -> Iterator[Part]:
    """`owners` are the objects whose reads are recorded. Given the reads `made`, skip what lies behind no such read."""
    for name, owner in owners:
        yield Part(f"{name}.{{}}", vars(owner), (f"{name}.{{}}", f"{name}.__dict__"))
        for key, value in _attributes_in(vars(owner)):
            reads = f"{name}.{key}", f"{name}.__dict__"
            if made is None or any(read in made for read in reads):
                yield from parts_below(reads[0], value, reads)
                held = named_tensors(value) if isinstance(value, nn.Module) and value is not root else ()
                yield from (Part(f"{reads[0]}.{path}", tensor, reads) for path, tensor in held)  # a callback's teacher


def parts_of_trainer(trainer: Trainer, made: Container[str] | None) -> Iterator[Part]:
    """Yield what the user keeps on the Trainer, where callbacks often leave values for the step."""
    yield Part("trainer.{}", vars(trainer), ("trainer.{}",))
    for key, value in _attributes_in(vars(trainer)):
        name = f"trainer.{key}"
        if key not in _TRAINERS_OWN and not key.startswith("_") and (made is None or name in made):
            yield from parts_below(name, value, (name,))


def parts_of_optimizers(trainer: Trainer) -> Iterator[Part]:
    for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
        yield Part("the optimizer's {}", group, _OPTIMIZERS)
    for config in trainer.lr_scheduler_configs:
        yield Part("the scheduler's {}", vars(config.scheduler), _OPTIMIZERS)


def parts_of_data(trainer: Trainer) -> Iterator[Part]:
    """Yield the attributes of what makes the batches, which are read ahead too."""
    loaders = lightning_internals.training_loaders(trainer)
    found = [getattr(loader, name, None) for loader in loaders for name in _IN_A_LOADER] + loaders
    yield from (Part("the dataset", each, (ALWAYS,)) for each in found if isinstance(each, list))
    owners: dict[int, Any] = {}
    for _ in range(_DATA_DEPTH):
        unbound = (each.__self__ if isinstance(each, types.MethodType) else each for each in found)
        new = {id(each): each for each in unbound if _is_data(each) and id(each) not in owners}
        owners |= new
        found = [value for each in new.values() for value in vars(each).values()]
        found += [item for each in found if type(each) is list and len(each) <= _FEW for item in each]
    for owner in owners.values():
        yield Part(f"{type(owner).__name__}.{{}}", vars(owner), (ALWAYS,))
        containers = ((key, value) for key, value in vars(owner).items() if isinstance(value, cells.CONTAINERS))
        yield from (Part(f"{type(owner).__name__}.{key}", value, (ALWAYS,)) for key, value in containers)


def _is_data(item: Any) -> bool:
    """A loader's iterator and a library's stream are left out, since threads of their own change them."""
    package = type(item).__module__
    if not hasattr(item, "__dict__") or isinstance(item, (LightningModule, DataLoader)) or package == "builtins":
        return False
    return is_users_module(package) or package.startswith(("torch.utils.data.dataset", "torchvision.", "argparse"))


def parts_below(name: str, value: Any, reads: tuple[str, ...] = (ALWAYS,)) -> Iterator[Part]:
    return (Part(name, found, reads) for _, found in cells.walk(value, (), Reach.OBJECTS))


def _attributes_in(space: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    internal = MODULE_INTERNALS if SUBMODULES in space else ()
    return ((key, value) for key, value in space.items() if type(value) not in ATOMS and key not in internal)
