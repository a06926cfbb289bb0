"""Backbones, heads and the frozen stack."""
