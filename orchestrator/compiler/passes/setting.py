"""What a pass may know beyond its operation's own arguments."""

from typing import Any, NamedTuple

from ..graph import Graph


class Setting(NamedTuple):
    has_16_bit_products: bool
    """Whether torch may have a fast product of 16-bit floats on the target. Below AVX-512 it has only plain loops."""
    has_gradients: bool
    is_decoding: bool
    """Whether the graph takes one token for each of a free number of sequences, so that its products have few rows."""

    @classmethod
    def of(cls, graph: Graph, target: str) -> "Setting":
        takes_tokens = any(item.shape[1:] == [1] and item.dtype == "int64" for item in graph.inputs)
        has_gradients = "tangents" in graph.extras
        return cls(target == "x86-64-v4", has_gradients, is_decoding=takes_tokens and not has_gradients)


def are_fixed(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)
