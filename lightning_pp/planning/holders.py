"""Decide which stages hold each parameter and buffer, from the uses that a dry run has shown."""

import dataclasses
from collections.abc import Collection, Mapping

from torch import nn

from lightning_pp._compat.torch_internals import address_of, no_overrides
from lightning_pp.errors import CutError
from lightning_pp.placeholders.substitutes import is_substitute
from lightning_pp.planning.dry_run import Lessons
from lightning_pp.replay.plan import Plan, Route
from lightning_pp.state.cells import tensor_name
from lightning_pp.utilities.layers import METRICS
from lightning_pp.utilities.memory import Geometry, is_plain
from lightning_pp.utilities.trees import named_tensors


def assign_holders(root: nn.Module, plan: Plan, route: Route, lessons: Lessons) -> Plan:
    """Decide which stages hold each parameter and buffer. A stage never gives up what it held before."""
    names = {id(tensor): name for name, tensor in named_tensors(root)}
    parameters = dict(root.named_parameters())
    used: dict[str, list[int]] = {name: [] for name in names.values()}
    layer_stages: dict[str, int] = {}
    for path, segment in route.layers.segment_of.items():
        layer, closed = root.get_submodule(path), path not in route.layers.opened
        for tensor in (*layer.parameters(recurse=closed), *layer.buffers()) if segment is not None else ():
            if closed or isinstance(tensor, nn.Parameter):
                layer_stages.setdefault(names[id(tensor)], plan.stage_of(segment or 0))
                used[names[id(tensor)]] += [plan.stage_of(segment or 0)] * (closed and path in route.layers.probed)
    everywhere = set(map(tensor_name, route.effects.glue_writes)) | _of_metrics(root, names)
    sharing = sharing_memory(root)
    for name in set().union(*sharing) & layer_stages.keys():  # a copy that came later would not share it
        used[name].append(layer_stages[name])
    local_only = (
        plan.local_only | parameters.keys() | ({tensor_name(path) for path in route.effects.layer_writes} & used.keys())
    )
    holders = dict(plan.holders)
    for name, stages in used.items():
        readers = [route.placement[chunk] for chunk in sorted(lessons.users.get(name, ()))]
        if name in everywhere:
            stages = list(range(plan.stages))
        elif name in parameters:
            stages = stages + readers
        elif name not in layer_stages:
            continue
        elif name in local_only and set(readers) - {layer_stages[name]}:
            raise CutError(f"The step reads `{name}` outside the layer that keeps it. Read it inside that layer.")
        stages = [*holders.get(name, ()), *stages] or [layer_stages.get(name, plan.stages - 1)]
        holders[name] = tuple(dict.fromkeys(stages))
    return dataclasses.replace(plan, holders=_kept_together(sharing, holders), local_only=frozenset(local_only))


def holders_by_layer(root: nn.Module, plan: Plan, changing: Collection[str]) -> Plan:
    """Keep parameters and `changing` buffers with their layers. This suits lockstep, which can move any weight."""
    names = {id(tensor): name for name, tensor in named_tensors(root)}
    holders: dict[str, tuple[int, ...]] = {}
    for path, segment in plan.segment_of.items():
        layer, closed = root.get_submodule(path), path not in plan.opened
        for tensor in (
            (*layer.parameters(recurse=closed), *layer.buffers(recurse=closed)) if segment is not None else ()
        ):
            if isinstance(tensor, nn.Parameter) or names[id(tensor)] in changing:
                stages = *holders.get(names[id(tensor)], ()), plan.stage_of(segment or 0)
                holders[names[id(tensor)]] = tuple(dict.fromkeys(stages))
    everywhere = _of_metrics(root, names)
    for name, _ in root.named_parameters():
        holders.setdefault(name, tuple(range(plan.stages)) if name in everywhere else (plan.stages - 1,))
    return dataclasses.replace(
        plan, holders=_kept_together(sharing_memory(root), holders), local_only=frozenset(holders)
    )


def sharing_memory(root: nn.Module) -> list[set[str]]:
    """Return the groups of parameters that share memory, as tied ones do after `load_state_dict(assign=True)`."""
    with no_overrides():
        real = [(n, p) for n, p in root.named_parameters() if is_plain(p) and p.untyped_storage().nbytes()]
        spans = [(address_of(p), Geometry.of(p).span, n) for n, p in real if p.numel() and not is_substitute(p)]
    groups: list[set[str]] = []
    end = 0
    for start, size, name in sorted(spans):
        groups += [set()] * (start >= end)
        groups[-1].add(name)
        end = max(end, start + size)
    return [group for group in groups if len(group) > 1]


def _of_metrics(root: nn.Module, names: Mapping[int, str]) -> set[str]:
    return {names[id(p)] for module in root.modules() if isinstance(module, METRICS) for p in module.parameters()}


def _kept_together(sharing: list[set[str]], holders: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """An update of one parameter changes those that share its memory, so a stage that holds one must hold all."""
    for group in sharing:
        stages = sorted({stage for name in group for stage in holders[name]})
        holders.update({name: tuple(dict.fromkeys((*holders[name], *stages))) for name in group})
    return holders


def find_homes(
    root: nn.Module, plan: Plan, route: Route, lessons: Lessons, before: Mapping[str, int]
) -> dict[str, int]:
    """Return each parameter's home: the first chunk that is known to use it, or that could call its layer."""
    names = {parameter: name for name, parameter in root.named_parameters()}
    users = {
        name: {*lessons.users.get(name, ()), *([before[name]] if name in before else ())} for name in names.values()
    }
    for path, segment in route.layers.segment_of.items():
        for parameter in root.get_submodule(path).parameters(recurse=path not in route.layers.opened):
            users[names[parameter]].add(route.segments.index(segment or 0))
    return {
        name: min(
            (chunk for chunk in chunks if route.placement[chunk] in plan.holders[name]),
            default=route.placement.index(plan.holders[name][0]),
        )
        for name, chunks in users.items()
    }
