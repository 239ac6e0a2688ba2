"""Faster ways to compute a graph's heavy operations, out of the kernels that torch ships or generates."""
