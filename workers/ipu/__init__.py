"""Compiling for an IPU, under the Poplar SDK's own interpreter."""
