"""Tell whether layers can move to other stages in the middle of a run, with nothing left behind.

Weights, buffers, gradients and the state of torch's optimizers can move. What the user's code keeps about a weight on
the stage that holds it cannot, such as a running average of the weight or of its gradient.
"""

from collections import Counter
from collections.abc import Sequence

from torch.optim import LBFGS, Optimizer

from lightning_pp._compat.torch_internals import has_late_hooks, is_sole_user_of_storage, no_overrides, storage_of
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders.tensors import Placeholder, was_gradient_read
from lightning_pp.placeholders.weights import live_stand_ins
from lightning_pp.planning.holders import sharing_memory
from lightning_pp.utilities.call_sites import is_users_module
from lightning_pp.utilities.layers import with_gradient_hooks
from lightning_pp.utilities.memory import is_dense


def why_unmovable(weights: Weights, optimizers: Sequence[Optimizer]) -> str | None:
    """Return a clause that says what this rank knows against a move, or None. Another rank may know more."""
    root, parameters = weights.root, list(weights.root.parameters())
    for kind in map(type, optimizers):
        if not kind.__module__.startswith("torch.optim.") or kind is LBFGS:
            return f"{kind.__name__} may keep state that cannot move"
    if is_users_module(getattr(getattr(root, "optimizer_zero_grad", None), "__module__", "")):
        return "`optimizer_zero_grad` may keep gradients for the next step"
    with no_overrides():
        has_hooks = with_gradient_hooks(root) or any(map(has_late_hooks, parameters))
    if has_hooks or any(map(was_gradient_read, parameters)):
        return "a hook reads gradients, and may keep something of them"
    own = {id(tensor) for _, tensor in weights.tensors()}
    if any(id(tensor) not in own for tensor in live_stand_ins()):
        return "a hook keeps a copy or a view of a weight"
    held = [tensor for tensor in weights.fetchable() if not isinstance(tensor, Placeholder)]
    with no_overrides():
        if not all(map(is_dense, held)):
            return "a weight is not a dense tensor"
        # The weights of a mapped file, or of an RNN under cuDNN, lie side by side in one storage.
        neighbours = Counter(map(storage_of, held))
        is_viewed = any(neighbours[storage_of(t)] == 1 and not is_sole_user_of_storage(t) for t in held)
    return "another tensor shares a weight's memory" if is_viewed or sharing_memory(root) else None
