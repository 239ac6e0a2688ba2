"""What a pass may know beyond its operation's own arguments."""

from typing import Any, NamedTuple

from ..graph import Graph, tensor_names

LANES = {"x86-64-v3": 8, "x86-64-v4": 16}
_ATTENTION = "aten._scaled_dot_product_flash_attention_for_cpu.default"


class Setting(NamedTuple):
    has_16_bit_products: bool
    """Whether torch may have a fast product of 16-bit floats on the target. Below AVX-512 it has only plain loops."""
    has_gradients: bool
    is_decoding: bool
    """Whether the graph takes one token for each of a free number of sequences, so that its products have few rows."""
    lanes: int = 0
    """How many floats a vector holds, or 0 if the library can have no `tiles`."""
    has_grouped_convolutions: bool = False
    reads_attention_sums: bool = False
    """Whether anything reads the second result of torch's attention kernel, as its gradient does."""

    @property
    def has_wide_vectors(self) -> bool:
        """Whether the library can have tiles of AVX-512, and `onednn`'s products."""
        return self.lanes == LANES["x86-64-v4"]

    @property
    def puts_channels_last(self) -> bool:
        """With AVX2, a network of plain convolutions gains less by that than the reordering of its weights costs."""
        return bool(self.lanes) and not self.has_gradients and (self.has_wide_vectors or self.has_grouped_convolutions)

    @classmethod
    def of(cls, graph: Graph, target: str, is_lean: bool) -> Setting:
        takes_tokens = any(item.shape[1:] == [1] and item.dtype == "int64" for item in graph.inputs)
        has_gradients = "tangents" in graph.extras
        lanes = LANES.get(target, 0) if is_lean else 0
        has_groups = any(
            each.operator == "aten.convolution.default" and each.args[-1] != 1 for each in graph.operations
        )
        read = {*graph.outputs, *(name for each in graph.operations for name in tensor_names(each))}
        reads_sums = any(each.operator == _ATTENTION and each.results[1] in read for each in graph.operations)
        is_decoding = takes_tokens and not has_gradients
        return cls(target == "x86-64-v4", has_gradients, is_decoding, lanes, has_groups, reads_sums)


def are_fixed(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)
