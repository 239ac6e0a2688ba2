"""All that is particular to transformers: `generate()` through executables that serve every batch and length.

Imported only for a model that has transformers' `generate`. Its KV cache needs nothing here: it is a box among the
arguments, which a call takes apart and updates as the model would.
"""

import contextvars
from typing import Any

from transformers import cache_utils

from ..arguments.call import Call, Dynamic
from .module import CompiledModule

_generating = contextvars.ContextVar("generating", default=False)
_NEW_TOKENS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "decoder_input_ids")


class Generating(CompiledModule):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._engine.infer_axes = _free_axes
        token = _generating.set(True)
        try:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            _generating.reset(token)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        """With a static cache on a GPU, transformers would put `torch.compile` around the forward."""
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for value in kwargs.values() if _generating.get() else ():  # The cache's keyword differs between releases.
            cache = value.self_attention_cache if isinstance(value, cache_utils.EncoderDecoderCache) else value
            if isinstance(cache, cache_utils.DynamicCache):
                _drop_windows(cache)
        return super().__call__(*args, **kwargs)


def _drop_windows(cache: Any) -> None:
    """A sliding layer counts its tokens in a Python int, so each step would be another call. The mask slides anyway."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.DynamicSlidingWindowLayer and not layer.is_initialized:
            cache.layers[index] = cache_utils.DynamicLayer()  # type: ignore[no-untyped-call]


def _free_axes(call: Call) -> Dynamic:
    """Prefill frees the prompt's length, and decoding the cache's."""
    if not _generating.get():
        return {}
    inputs = dict(zip(call.names, call.inputs, strict=True))
    cached = [name for name, tensor in inputs.items() if name.endswith((".keys", ".values")) and tensor.dim() == 4]
    axes = {name: {0: "batch", 2: "source" if "cross_attention" in name else "past"} for name in cached}
    for name, tensor in inputs.items():
        if name in _NEW_TOKENS:
            axes[name] = {0: "batch"} if cached and tensor.shape[1] == 1 else {0: "batch", 1: "new"}
        elif name == "cache_position" and not (cached and len(tensor) == 1):
            axes[name] = {0: "new"}
        elif name.endswith("attention_mask") and tensor.dim() == 2:
            axes[name] = {0: "batch", 1: name}
        elif name == "attention_mask" and tensor.dim() == 4 and tensor.shape[2] == 1:  # A static cache's.
            axes[name] = {0: "batch", 3: name}
        elif name.startswith("encoder_outputs"):
            axes[name] = {0: "batch", 1: "source"}
    return axes
