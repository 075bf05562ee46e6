"""Record the Python numbers that a layer reads from its tensors, since it may branch on them."""

from collections import defaultdict
from typing import Any

from torch.overrides import TorchFunctionMode

from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.torch_functions import READS


class ReadWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.reads: dict[str, set[Any]] = defaultdict(set)  # by call site

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if type(result) in (bool, int, float) and function in READS:
            self.reads[call_site()].add(result)
        return result
