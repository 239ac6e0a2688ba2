"""Asking for a weight's numbers shortly before a product's loop reads them.

The CPU fetches ahead by itself only when loads come as fast as memory can answer, and never across a page. A tile
computes between its loads, so without these hints it waits for memory and computes in turns. A hint changes no result,
and one past the end of the weight is ignored.
"""

import re

_LINE = 64
_AHEAD = 1024
"""In bytes. Half or twice as far is a few percent slower."""
_INNERMOST_LOOP = re.compile(r"(?P<head>for\(int64_t x2=.*\s*\{)(?P<body>(?s:.*?))(?=for ?\(|\Z)")
_READ_IN_ORDER = re.compile(r"(in_ptr\d+)(?:\[| \+ )(static_cast<int64_t>\(x2 \+ [^,\]]*\))")


def with_hints(kernels: str) -> str:
    """Each stream that an innermost loop reads in order gets one hint for each line of the cache."""

    def hinted(loop: re.Match[str]) -> str:
        streams: dict[str, list[str]] = {}
        for pointer, index in dict.fromkeys(_READ_IN_ORDER.findall(loop["body"])):
            streams.setdefault(pointer, []).append(
                f"__builtin_prefetch((const char*)({pointer} + {index}) + {_AHEAD});"
            )
        hints = [f"if (x2 * sizeof *{each} % {_LINE} == 0) {{ {' '.join(streams[each])} }}" for each in streams]
        return " ".join([loop["head"], *hints]) + loop["body"]

    return _INNERMOST_LOOP.sub(hinted, kernels)
