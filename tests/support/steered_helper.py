"""A helper in a file of its own, for `steered`."""

FACTOR = 2.0


def scale(x):
    return x * FACTOR
