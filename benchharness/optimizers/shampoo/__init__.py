"""Shampoo, SOAP, KL-Shampoo and Kron, which precondition a tensor along each of its axes."""

from benchharness.optimizers.shampoo.distributed import distributed_shampoo
from benchharness.optimizers.shampoo.grafting import GraftingType
from benchharness.optimizers.shampoo.soap import soap

__all__ = ["GraftingType", "distributed_shampoo", "soap"]
