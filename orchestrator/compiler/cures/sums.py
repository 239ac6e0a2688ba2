"""Keeping the digits of a sum over a free axis, however long that axis grows."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from ...compat import inductor_hooks

_CASCADE = Path(__file__).with_name("cascade.h").read_text(encoding="utf-8")
_FUNCTION = 'extern "C"'


def cascade_if_free(original: Any, kernel: Any, kind: str, dtype: torch.dtype, *rest: Any) -> Any:
    """Inductor adds in cascades only if it knows that there are over 4,096 terms."""
    if kind == "sum" and dtype == torch.float32 and inductor_hooks.has_free_number_of_terms(kernel):
        return True
    return original(kernel, kind, dtype, *rest)


def without_cascades() -> contextlib.AbstractContextManager[None]:
    """For the routines of products and attention, whose many sums must stay in registers. ATen's use none either."""
    return inductor_hooks.replaced({inductor_hooks.SUMS_IN_CASCADES: lambda *args: False})


def with_our_cascade(original: Any, *args: Any, **keywords: Any) -> str:
    source: str = original(*args, **keywords)
    if inductor_hooks.CASCADE_TYPE not in source:
        return source
    return source.replace(inductor_hooks.CASCADE_TYPE, "Cascade").replace(_FUNCTION, _CASCADE + _FUNCTION, 1)
