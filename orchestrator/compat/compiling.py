"""Which code is told that it is being compiled.

Code that asks `torch.compiler.is_compiling()` may compute something else on a yes: some encoders then skip their
default mask. So a model hears no, as it does in eager. Only the files below hear yes. They ask in order to avoid a look
at a tensor's values that would pick a faster way to the same result.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable

import torch

from .patches import patched

_TOLD_YES = (
    "/torch/nn/modules/transformer.py",
    "/transformers/cache_utils.py",
    "/transformers/integrations/moe.py",
    "/transformers/integrations/sdpa_attention.py",
    "/transformers/masking_utils.py",
    "/transformers/modeling_attn_mask_utils.py",
    "/transformers/modeling_utils.py",
    "/transformers/pytorch_utils.py",
    "/transformers/utils/generic.py",
)
_PASSES_THE_QUESTION_ON = "/transformers/utils/import_utils.py"
_CHECKS_VALUES = "torch_compilable_check"


def as_compiling() -> contextlib.AbstractContextManager[None]:
    """Give those answers, on this thread alone."""
    return patched(torch.compiler, "is_compiling", _answer)


def _answer(original: Callable[[], bool]) -> bool:
    # The two innermost frames are this function's and the patch's.
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        code = frame.f_code
        if not code.co_filename.endswith(_PASSES_THE_QUESTION_ON):
            return code.co_filename.endswith(_TOLD_YES) or original()
        if code.co_name == _CHECKS_VALUES:
            return True
    return original()
