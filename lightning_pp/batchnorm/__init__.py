"""Synchronised batch norm whose collectives keep one order on every rank. It works with or without the strategy."""

from lightning_pp.batchnorm.layer import OrderedSyncBatchNorm

__all__ = ["OrderedSyncBatchNorm"]
