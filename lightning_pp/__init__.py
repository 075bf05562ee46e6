"""Pipeline parallelism for an unchanged LightningModule: `Trainer(strategy="pp_align")`."""

from lightning.pytorch.strategies import StrategyRegistry as _StrategyRegistry

from lightning_pp._compat import old_modules as _old_modules
from lightning_pp._compat import old_package as _old_package
from lightning_pp.batchnorm import OrderedSyncBatchNorm
from lightning_pp.data.module import AlignedDataModule
from lightning_pp.strategy import PPAlignStrategy
from lightning_pp.tools.planning import plan
from lightning_pp.tools.verify import verify

__all__ = ["AlignedDataModule", "OrderedSyncBatchNorm", "PPAlignStrategy", "plan", "verify"]

_old_modules.register()
PPAlignStrategy.register_strategies(_StrategyRegistry)
_old_package.introduce(PPAlignStrategy)
