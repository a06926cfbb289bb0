"""Batched image augmentation."""
