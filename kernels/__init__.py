"""Fused Triton kernels, each with a PyTorch reference beside it."""

from cpns.kernels.cpns.api import CpnsTerms, cpns_loss

__all__ = ["CpnsTerms", "cpns_loss"]
