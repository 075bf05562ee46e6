"""Classify operators by how lockstep must run them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from lightning_pp._compat import torch_internals
from lightning_pp.utilities.labels import checksum

_aten = torch.ops.aten
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


class Kind(Enum):
    VIEW = auto()  # needs no values
    FROM_HOST = auto()  # makes a tensor of Python's or NumPy's numbers
    EVERYWHERE = auto()
    LISTS = auto()  # treats the tensors of its lists one by one
    ALLOCATION = auto()
    PLAIN = auto()


@dataclass(slots=True)
class Traits:
    op: Any
    run: Callable[..., Any]
    kind: Kind = Kind.PLAIN
    is_composite: bool = False
    is_mutable: bool = False
    is_random: bool = False
    is_regular: bool = False  # whether the shapes of its inputs settle those of its result
    is_view: bool = False  # always returns a view, never a copy
    is_pure: bool = False  # regular, and with no effect besides its result
    number: int = 0  # the same in every process
    pointwise: str = ""  # its name, if it changes each element by itself


KNOWN: dict[int, Traits] = {}  # by id, since an operator's hash is computed in Python


def learn(op: Any) -> Traits:
    traits = KNOWN[id(op)] = _traits_of(op) if hasattr(op, "tags") else Traits(op, op)  # higher-order ops have no tags
    return traits


def _traits_of(op: Any) -> Traits:
    tags, name, traits = set(op.tags), op.overloadpacket.__name__, Traits(op, torch_internals.beneath_python(op))
    traits.number, traits.pointwise = checksum(name), name if torch.Tag.pointwise in tags and name != "clone" else ""
    if op.namespace in ("c10d", "_c10d_functional") or name in ("resize_", "resize_as_"):
        traits.kind = Kind.EVERYWHERE
    elif op is _aten.lift_fresh.default:
        traits.kind = Kind.FROM_HOST
    elif op.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view":
        traits.kind = Kind.VIEW
    elif name.startswith("_foreach_") or name in _FUSED:
        traits.kind = Kind.LISTS
    elif op in (_aten.zeros.default, _aten.empty.memory_format):
        traits.kind = Kind.ALLOCATION
    traits.is_composite, traits.is_mutable = torch_internals.is_composite(op), torch_internals.is_mutable(op)
    traits.is_random = torch.Tag.nondeterministic_seeded in tags
    is_dynamic = bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
    has_effect = traits.is_mutable or torch_internals.has_results(op)
    traits.is_regular = op.namespace == "aten" and not is_dynamic and has_effect
    traits.is_view = traits.kind is Kind.VIEW and not traits.is_composite
    is_special = traits.is_composite or traits.is_mutable or traits.is_random or "batch_norm" in name
    traits.is_pure = traits.kind is Kind.PLAIN and traits.is_regular and not is_special
    return traits
