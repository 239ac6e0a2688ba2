"""Keeping the loops over free sizes on one thread in the calls where they are short.

Inductor decides that as it builds, and only where the sizes are fixed. Waking the other threads and fetching their
results takes microseconds, which for one token is more than the loops do.
"""

import re

_LEAST_SHARED = 16_384
"""The steps of all the loops in a parallel region. Inductor shares out one loop of fixed size from half as many."""
_REGION = re.compile(r"^(?P<indent> *)#pragma omp parallel$(?P<body>.*?^(?P=indent)}$)", re.MULTILINE | re.DOTALL)
_LOOP = re.compile(r"^(?P<indent> *)for\(int64_t (x\d+)=.*?; \2<(?P<length>.*); \2\+=", re.MULTILINE)


def shared_only_if_long(kernels: str) -> str:
    def with_condition(region: re.Match[str]) -> str:
        steps = _steps(region["body"])
        if "ks" not in steps:  # Inductor's kernels name their free sizes `ks0`, `ks1`, ...
            return region[0]
        return f"{region['indent']}#pragma omp parallel if({steps} >= {_LEAST_SHARED}){region['body']}"

    return _REGION.sub(with_condition, kernels)


def _steps(code: str) -> str:
    """C++ for the sum, over the innermost loops, of their length times the lengths of the loops around them."""
    nests: list[list[re.Match[str]]] = [[]]
    for loop in _LOOP.finditer(code):
        around = [outer for outer in nests[-1] if len(outer["indent"]) < len(loop["indent"])]
        if around == nests[-1]:
            nests.pop()
        nests.append([*around, loop])
    return " + ".join(" * ".join(loop["length"] for loop in nest) for nest in nests)
