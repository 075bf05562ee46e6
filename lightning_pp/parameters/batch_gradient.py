"""Keep one batch's gradient apart from those accumulated before it, so that it can be scaled or dropped."""

from torch import Tensor, nn


class BatchGradient:
    def __init__(self, root: nn.Module, sets_aside: bool) -> None:
        """With `sets_aside`, move any earlier gradients out of `.grad`, which takes the memory of a second set."""
        self._parameters = list(root.parameters())
        earlier = {parameter: parameter.grad for parameter in self._parameters if parameter.grad is not None}
        self.is_separate = sets_aside or not earlier
        self._aside: dict[nn.Parameter, Tensor] = earlier if sets_aside else {}
        for parameter in self._aside:
            parameter.grad = None

    def drop(self) -> None:
        assert self.is_separate
        for parameter in self._parameters:
            parameter.grad = self._aside.pop(parameter, None)

    def add(self, factor: float) -> None:
        """Multiply this batch's gradient by `factor`, and add it to the earlier gradients."""
        for parameter in self._parameters:
            own, earlier = parameter.grad, self._aside.pop(parameter, None)
            if own is not None:
                own.mul_(factor)
            if earlier is not None:
                parameter.grad = (
                    earlier if own is None else own.add_(earlier) if earlier.is_sparse else earlier.add_(own)
                )
