"""Attach the sharded optimizer and master weights to the user's optimizers, if those can work on a part."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.errors import PipelineError
from lightning_pp.runtime.stage import Stage
from lightning_pp.trainer.coordination.hooks import written_hooks
from lightning_pp.trainer.optimization.optimizers import may_couple_parameters, repeats_closure

_SEE_GRADIENTS = (
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"),
    *("optimizer_step", "on_train_batch_end", "on_train_batch_start", "on_before_zero_grad", "optimizer_zero_grad"),
)
_TRIAL_STEPS = 16
_TRIAL_SHAPE = 192, 160  # large enough for optimizers that factor or quantise only large tensors


def may_scatter_gradients(trainer: Trainer, stage: Stage) -> bool:
    """Return whether no hook of the user's could see a gradient that is summed only in some rows. Collective."""
    return not written_hooks(trainer, stage.ranks, _SEE_GRADIENTS) and trainer.lightning_module.automatic_optimization


def check_optimizer(optimizer: Optimizer, stage: Stage) -> None:
    """Refuse an optimizer whose update of a part would differ from that part of its update."""
    wants_parts = {
        "`shard_optimizer` or `fully_shard`": stage.shares.count > 1,
        "tensor parallelism": stage.weights.splits,
    }
    cause = next((name for name, is_on in wants_parts.items() if is_on), None)
    if cause is None and not stage.updates.are_plain and (may_couple_parameters(optimizer) or _repeats(optimizer)):
        cause = "`master_weights`"
    if cause and (why := _why_not_element_wise(optimizer, stage.ranks.device)):
        raise PipelineError(
            f"{type(optimizer).__name__} cannot be used with {cause}, since {why}. Use an optimizer that updates each "
            "element by itself, such as AdamW or SGD, or leave that option out."
        )


@contextlib.contextmanager
def stepping_on_own_part(optimizer: Optimizer, stage: Stage) -> Iterator[None]:
    """Replace the parameters by this rank's parts within each step of the optimizer, once its closure has run."""
    replaced, depth = contextlib.ExitStack(), 0  # a subclass's step may call its parent's, and so the hooks again

    def replace() -> None:
        replaced.enter_context(stage.lockstep.paused())
        stage.ranks.settle()
        replaced.enter_context(stage.updates.on_own_part(optimizer))

    def before(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal depth
        depth += 1
        closure: Callable[[], Any] | None = kwargs.pop("closure", None) or (args[1] if len(args) > 1 else None)

        def then_replace() -> Any:
            nonlocal depth
            depth, outer = 0, depth  # in case it raises
            loss = closure() if closure else None
            replace()
            depth = outer
            return loss

        if depth == 1 and closure is None:
            then_replace()
        chosen = then_replace if depth == 1 and closure else closure
        return (args[0], *args[2:]), {**kwargs, **({"closure": chosen} if chosen else {})}

    def after(*_: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            replaced.close()

    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after) as handle:
        hooks: Any = handle.hooks_dict_ref()
        hooks.move_to_end(handle.id, last=False)  # the user's hooks must see whole parameters
        try:
            yield
        finally:
            if depth:  # the step has raised, perhaps on this rank alone, so restore the parameters without gathering
                stage.ranks.break_off()
                replaced.__exit__(PipelineError, PipelineError(), None)


def _repeats(optimizer: Optimizer) -> bool:
    return repeats_closure(type(optimizer))  # type: ignore[arg-type]


def _why_not_element_wise(optimizer: Optimizer, device: torch.device) -> str | None:
    """Try each group's settings on a matrix and a vector, and again on their blocks with an optimizer for each."""
    if _repeats(optimizer):
        return "it evaluates the model again within its step"
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return "it wraps another optimizer"
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1 + _TRIAL_STEPS, *_TRIAL_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
    rows, columns = (torch.logspace(-0.5, 0.5, size, dtype=torch.float32, device="cpu") for size in _TRIAL_SHAPE)
    matrices = ((noise + noise[0] + 1) * rows[:, None] * columns).to(device)  # a drift lets adaptive rates grow
    vectors = matrices[:, 0].flip(1)
    blocks = [block for half in matrices.chunk(2, 1) for block in half.chunk(2, 2)]
    for group in {repr({**group, "params": None}): group for group in optimizer.param_groups}.values():
        try:
            (matrix, vector), totals = _trained(optimizer, group, [matrices, vectors])
            parts = [_trained(optimizer, group, [part]) for part in (*blocks, *vectors.chunk(2, 1))]
        except Exception as error:
            return f"it fails on a part of a parameter ({error})"
        expected = [*(block for half in matrix.chunk(2) for block in half.chunk(2, 1)), *vector.chunk(2)]
        for ((moved,), own_totals), wanted in zip(parts, expected, strict=True):
            if own_totals != totals or not (moved - wanted).norm() <= 1e-3 * wanted.norm():
                return "its update of an element depends on the others"
    return None


def _trained(optimizer: Optimizer, group: dict[str, Any], cases: list[Tensor]) -> tuple[list[Tensor], list[float]]:
    """Let a copy of the optimizer train parameters. Each case stacks a start and the gradients.

    Return how far they have moved, and the numbers that the optimizer keeps beside them, such as a running norm.
    """
    parameters, twin = [nn.Parameter(case[0].clone()) for case in cases], object.__new__(type(optimizer))
    # A warm-up may begin at a rate of 0.
    rate = {"lr": 0.01} if isinstance(group.get("lr"), (float, Tensor)) and group["lr"] < 0.01 else {}
    settings = copy.deepcopy({**group, **rate, "params": None})
    own = {name: copy.copy(value) for name, value in vars(optimizer).items() if not callable(value)}
    own |= {name: type(value)() for name, value in own.items() if name.endswith("_hooks")}
    vars(twin).update(own, state=defaultdict(dict), param_groups=[{**settings, "params": parameters}])
    with torch.random.fork_rng(devices=[cases[0].device] * cases[0].is_cuda):
        for step in range(1, len(cases[0])):
            for parameter, case in zip(parameters, cases, strict=True):
                parameter.grad = case[step].clone()
            twin.step()
    kept = (*twin.param_groups[0].values(), *twin.state[parameters[0]].values())
    numbers = [float(v) for v in kept if isinstance(v, float) or (isinstance(v, Tensor) and v.numel() == 1)]
    return [parameter.detach() - case[0] for parameter, case in zip(parameters, cases, strict=True)], numbers
