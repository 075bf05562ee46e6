"""A converted model that 0.2 has pickled whole names modules that have moved since. Their old names still import."""

import importlib
import sys

_MOVED = {"batchnorm.roster": "batchnorm.registry", "batchnorm.conversion": "batchnorm.layer"}


def register() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"lightning_pp.{old}"] = importlib.import_module(f"lightning_pp.{new}")
