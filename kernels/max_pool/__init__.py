"""Pooling for stems that ran as one convolution."""
