"""Shampoo, SOAP, KL-Shampoo and Kron, which precondition a tensor along each of its axes."""

from benchharness.optimizers.shampoo.grafting import GraftingType

__all__ = ["GraftingType"]
