"""Keep a hook from taking a weight's tensor-parallel shard for the weight.

Outside `forward`, a divided parameter and its gradient are plain tensors of the shard's shape. What a hook computes
from them is marked as a `LocalShard`, so that element-wise edits work, and totals, rows and saving are refused. An
initialiser runs on a whole tensor, of which the shard takes its part.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import FANS, no_overrides, storage_of, tree_map_only
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.placeholders.weights import weight_of
from lightning_pp.sharding import calls
from lightning_pp.sharding.local_shards import LocalShard, mark, refuse_saving
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import Author, author_of
from lightning_pp.utilities.trees import tensors_in

_UNWATCHED = torch_functions.BOOKKEEPING | torch_functions.ALIASES | torch_functions.LOOKALIKES


class ShardsInHooks(TorchFunctionMode):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._weights, self._is_paused = weights, False
        self._names: dict[int, str] = {}  # by a divided parameter's id, or its storage or its gradient's

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this around a hook."""
        if not self._weights.splits:
            yield
            return
        self._names = {}
        names = [name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")]
        whole = [(nn.init, name, self._on_whole(getattr(nn.init, name))) for name in names]
        with patched([*whole, (*FANS, functools.partial(self._fans, getattr(*FANS)))]), self:
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Enter this around code that knows about shards, such as a checkpoint's."""
        return patched([(self, "_is_paused", True)])

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, is_ours = kwargs or {}, author_of(sys._getframe(1).f_code.co_filename) is Author.OURS
        if function in _UNWATCHED or self._is_paused or is_ours or calls.is_in_parallel_module():
            return function(*args, **kwargs)
        if function in torch_functions.DRAWS:
            return self._on_whole(function)(*args, **kwargs)
        if function == torch_functions.SET_DATA or not any(map(self._name_of, tensors_in(*args, kwargs))):
            self._names = {} if function == torch_functions.SET_DATA else self._names
            return function(*args, **kwargs)
        if function in (Tensor.untyped_storage, Tensor.data_ptr):  # as pickle and safetensors ask for
            refuse_saving()
        writes = torch_functions.writes_first_argument(function)
        if writes and isinstance(args[0], Placeholder):  # it counts only on the stage that holds the weight
            return function(*args, **kwargs)
        marked, keywords = tree_map_only(Tensor, self._marked, (args, kwargs))
        result = function(*marked, **keywords)
        return args[0] if args and result is marked[0] else result

    def _name_of(self, tensor: Tensor) -> str | None:
        """Return the name of the divided parameter that the tensor is, or is an alias or the gradient of."""
        with no_overrides():
            for own, weight in () if self._names else self._weights.tensors():
                if own in self._weights.splits:
                    keys = id(weight), *map(storage_of, tensors_in(weight, weight.grad))
                    self._names.update(dict.fromkeys(keys, own))
            name = self._names.get(id(weight_of(tensor))) or self._names.get(storage_of(tensor))
            return name if name and tensor.shape == self._weights.box_of(name, tensor).shape else None

    def _marked(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, LocalShard) or (name := self._name_of(tensor)) is None:
            return tensor
        return mark(tensor[...], self._weights.splits[name].dim)  # indexing also fetches a placeholder's values

    def _on_whole(self, initialiser: Callable[..., Any]) -> Callable[..., Any]:
        def initialise(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if (name := self._name_of(tensor)) is None:
                return initialiser(tensor, *args, **kwargs)
            box = self._weights.box_of(name, tensor)
            with self.paused(), torch.no_grad():
                whole = initialiser(torch.empty(box.whole, dtype=tensor.dtype, device=tensor.device), *args, **kwargs)
                return tensor.copy_(box.view(whole))

        return initialise

    def _fans(self, stock: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        name = self._name_of(tensor)
        return stock(torch.empty(self._weights.splits[name].shape, device="meta") if name else tensor)
