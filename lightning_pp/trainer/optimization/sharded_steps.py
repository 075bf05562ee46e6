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
    """Try each group's settings on a matrix, whole and in blocks that have separate optimizers."""
    if _repeats(optimizer):
        return "it evaluates the model again within its step"
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return "it wraps another optimizer"
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(4, *_TRIAL_SHAPE, generator=generator, dtype=torch.float32, device="cpu").to(device)
    scales = torch.logspace(-1, 1, _TRIAL_SHAPE[0], dtype=torch.float32, device=device)[:, None]
    settings = {repr({**group, "params": None}): group for group in optimizer.param_groups}
    for group in settings.values():
        cases = [start * scales, *(gradient * scales for gradient in gradients)]
        try:
            whole = _trained(optimizer, group, cases)
            halves = [_trained(optimizer, group, list(half)) for half in zip(*(c.chunk(2) for c in cases), strict=True)]
        except Exception as error:
            return f"it fails on a part of a parameter ({error})"
        if not (torch.cat(halves) - whole).norm() <= 1e-4 * whole.norm():
            return "its update of an element depends on the others"
    return None


def _trained(optimizer: Optimizer, group: dict[str, Any], cases: list[Tensor]) -> Tensor:
    """Return how far a copy of the optimizer moves `cases[0]`, with the other cases as gradients."""
    parameter, twin = nn.Parameter(cases[0].clone()), object.__new__(type(optimizer))
    # A warm-up may begin at a rate of 0.
    rate = {"lr": 0.01} if isinstance(group.get("lr"), (float, Tensor)) and group["lr"] < 0.01 else {}
    own = {name: copy.copy(value) for name, value in vars(optimizer).items() if not callable(value)}
    own |= {name: type(value)() for name, value in own.items() if name.endswith("_hooks")}
    vars(twin).update(own, state=defaultdict(dict), param_groups=[{**group, **rate, "params": [parameter]}])
    with torch.random.fork_rng(devices=[parameter.device] * parameter.is_cuda):
        for gradient in cases[1:]:
            parameter.grad = gradient.clone()
            twin.step()
    return parameter.detach() - cases[0]
