"""Asking for a weight's numbers shortly before a product's loop reads them.

The CPU fetches ahead by itself only when loads come as fast as memory can answer, and never across a page. A tile
computes between its loads, so without these hints it waits for memory and computes in turns. A hint changes no result,
and one past the end of the weight is ignored.
"""

import re
import statistics

_LINE = 64
_AHEAD = 1024
"""In bytes. Half or twice as far is a few percent slower."""
_UNROLLED = '_Pragma("GCC unroll 4")'
_INNERMOST_LOOP = re.compile(
    r"for\(int64_t x2=(?P<start>[^;]*); x2<(?P<end>[^;]*); (?P<rest>x2\+=(?s:.*?))(?=for ?\(|\Z)"
)
_READ_IN_ORDER = re.compile(r"(in_ptr\d+)(?:\[| \+ )(static_cast<int64_t>\(x2 \+ [^,\]]*\))")


def with_hints(kernels: str) -> str:
    """Each innermost loop goes a line of the cache at a time, and begins a line with a hint for each slice.

    A test for the start of a line in each step would leave a tile of AVX2 short of slots for its instructions.
    """

    def hinted(loop: re.Match[str]) -> str:
        reads = [*dict.fromkeys(_READ_IN_ORDER.findall(loop["rest"]))]
        if not reads:
            return loop[0]
        weight = statistics.mode(pointer for pointer, _ in reads)  # It is read in several places, and x in one.
        hints = [
            f"__builtin_prefetch((const char*)({weight} + {index}) + {_AHEAD})"
            for pointer, index in reads
            if pointer == weight
        ]
        line = f"line_end = std::min<int64_t>({loop['end']}, x2 + {_LINE} / sizeof *{weight})"
        lines = f"for(int64_t x2={loop['start']}, line_end; x2<{loop['end']};)"
        return f"{lines} {_UNROLLED} for({', '.join([*hints, line])}; x2<line_end; {loop['rest']}"

    return _INNERMOST_LOOP.sub(hinted, kernels)
