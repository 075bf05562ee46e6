"""Convert between the optimizer state that the ranks have and a checkpoint's, which is whole and in DDP's format."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp._compat import lightning_internals
from lightning_pp.parameters.delivery import deliver
from lightning_pp.parameters.updates import MASTER
from lightning_pp.placeholders.lazy import values_of
from lightning_pp.runtime.stage import Stage
from lightning_pp.sharding.boxes import Piece
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.pickling import put_together, take_apart


def in_pieces(optimizer: Optimizer, saved: dict[str, Any], stage: Stage) -> dict[str, Any]:
    """Return the optimizer's `state_dict`, with a `Piece` for each tensor that is only a part of the whole."""
    state = dict(saved.get("state", {}))  # Lightning's stand-in for a missing optimizer saves nothing
    for key, (name, parameter) in _parameters(optimizer, saved, stage).items():
        shard = stage.weights.box_of(name, parameter)
        boxes = {box.shape: box for box in (shard, stage.shares.within(shard)) if name and box.shape != box.whole}
        if boxes and key in state:
            state[key] = {
                entry: Piece(value, boxes[value.shape]) if isinstance(value, Tensor) and value.shape in boxes else value
                for entry, value in state[key].items()
            }
    return {**saved, "state": state}


def merged_on_rank_zero(saved: dict[str, Any], stage: Stage) -> dict[str, Any] | None:
    """Merge the results of `in_pieces` in rank 0's host memory. Other ranks get None. All ranks must call this."""
    ranks, transport, merged = stage.ranks, stage.transport, dict[Any, Any]()
    senders = [rank for rank in range(ranks.size) if ranks.replica_of(rank) < stage.shares.count]
    if ranks.rank:
        for entry in (*saved["state"].items(), None) if ranks.rank in senders else ():
            transport.send_object(entry, 0)
        return None

    def entries() -> Iterator[tuple[Any, Any]]:
        yield from saved["state"].items()
        for sender in senders[1:]:
            yield from iter(lambda sender=sender: transport.receive_object(sender, on_host=True), None)  # type: ignore[misc]

    for key, state in entries():
        pieces = (
            {name: part for name, part in state.items() if isinstance(part, Piece)} if isinstance(state, dict) else {}
        )
        if not merged.get(key):
            merged[key] = {**state, **dict.fromkeys(pieces)} if pieces else state
        for name, piece in pieces.items():
            merged[key][name] = piece.put_into(merged[key][name])
    return {**saved, "state": dict(sorted(merged.items(), key=lambda item: (isinstance(item[0], str), item[0])))}


def hand_out(saved: Sequence[Mapping[str, Any]], optimizers: Sequence[Optimizer], stage: Stage) -> None:
    """Give each rank its part of rank 0's state, for the parameters that it holds. All ranks must call this."""
    ranks, weights = stage.ranks, stage.weights
    for own_saved, optimizer in zip(saved, optimizers, strict=False):
        parameters = _parameters(optimizer, own_saved, stage)
        apart = {key: take_apart(entry, _is_dense_tensor) for key, entry in own_saved["state"].items()}
        outlines = ranks.broadcast({key: (skeleton, len(parts)) for key, (skeleton, parts) in apart.items()}, 0)
        held = [
            key for key in outlines if key not in parameters or ranks.stage in weights.holders_of(parameters[key][0])
        ]
        tensors = {(key, at): part for key, (_, parts) in apart.items() for at, part in enumerate(parts)}
        wanted = {(key, at) for key in held for at in range(outlines[key][1])}
        found = {}
        for (key, at), tensor in deliver(tensors, wanted, 0, ranks, stage.transport):
            name, parameter = parameters.get(key, ("", tensor))
            box = stage.shares.within(weights.box_of(name, parameter)) if name else None
            is_cut = box is not None and box.shape != box.whole == tensor.shape
            found[key, at] = box.cut(values_of(tensor)) if box and is_cut else values_of(tensor).clone()
        states = {
            key: put_together(outlines[key][0], [found.pop((key, at)) for at in range(outlines[key][1])])
            for key in held
        }
        _load(optimizer, states, parameters, stage)
    lightning_internals.optimizers_to_device(optimizers, ranks.device)


def _load(
    optimizer: Optimizer, states: dict[Any, Any], parameters: Mapping[int, tuple[str, Tensor]], stage: Stage
) -> None:
    """Load the state. Torch casts it to each parameter's type, so put back the float32 state of master weights."""
    positions = {key: position for position, key in enumerate(parameters)}
    wide = {
        key: dict(states[key])
        for key in states.keys() & parameters.keys()
        if stage.updates.has_master(parameters[key][1])
    }
    for key in states.keys() & parameters.keys():
        states[key].pop(MASTER, None)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {positions.get(k, k): v for k, v in states.items()}})
    for key, state in wide.items():
        floats = {
            name: value for name, value in state.items() if isinstance(value, Tensor) and value.is_floating_point()
        }
        optimizer.state[parameters[key][1]].update({n: v.float() for n, v in floats.items() if n != "step"})


def _parameters(optimizer: Optimizer, saved: Mapping[str, Any], stage: Stage) -> dict[int, tuple[str, Tensor]]:
    """Return the optimizer's tensors by their keys in `saved`. One that is not the module's has an empty name."""
    names = {id(tensor): name for name, tensor in stage.weights.tensors()}
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
    return {key: (names.get(id(tensor), ""), tensor) for key, tensor in zip(keys, tensors, strict=True)}


def _is_dense_tensor(part: Any) -> bool:
    return isinstance(part, Tensor) and is_dense(part)
