"""Tell when the set of trained parameters has changed for long enough to look for better cuts."""

from torch import nn

from lightning_pp._compat.torch_internals import no_overrides

_CALM = 256  # optimizer steps. After a set has lasted this long, the next one is looked at without a wait.


class FreezeWatch:
    """Each look doubles the wait before the next, so a model that keeps toggling is soon left alone.

    The first look has no wait, so that new optimizer state is made on the stage where it will stay.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._parameters: list[nn.Parameter] = []  # fixed, since a hook may add a module on one rank alone
        self._judged: list[bool] | None = None  # the set for which the cuts were last chosen or kept
        self._latest: list[bool] | None = None
        self._age = self._wait = 0  # in optimizer steps
        self._is_in_window = False

    def note_plan(self) -> None:
        self._parameters = []
        self._judged = self._trained()

    def is_due(self, closes_window: bool) -> bool:
        """Call this before each training batch. It is true only for the first batch of an accumulation window."""
        was_in_window, self._is_in_window = self._is_in_window, not closes_window
        if was_in_window:
            return False
        trained, self._age = self._trained(), self._age + 1
        if self._age >= _CALM:
            self._wait = 0
        if trained != self._latest:
            self._latest, self._age = trained, 0
        return trained != self._judged and self._age >= self._wait

    def note_look(self) -> None:
        self._judged, self._wait = self._latest, 2 * self._wait + 2

    def _trained(self) -> list[bool]:
        self._parameters = self._parameters or list(self._root.parameters())
        with no_overrides():
            return [parameter.requires_grad for parameter in self._parameters]
