"""This batch norm keeps its collectives in one order on every rank. It also works without the strategy."""

from lightning_pp.batchnorm.layer import OrderedSyncBatchNorm

__all__ = ["OrderedSyncBatchNorm"]
