"""Distributed Shampoo and SOAP, which precondition each block of a tensor along every axis."""

from benchharness.optimizers.shampoo.distributed import distributed_shampoo
from benchharness.optimizers.shampoo.grafting import GraftingType
from benchharness.optimizers.shampoo.soap import soap

__all__ = ["GraftingType", "distributed_shampoo", "soap"]
