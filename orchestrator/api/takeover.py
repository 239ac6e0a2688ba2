"""Under `orchestrate run`, `torch.compile` and `Module.compile` are ours. They keep torch's ways."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from ..compat import optimized
from .compile import compile


def compile_as_torch_would(torchs: Callable[..., Any], model: Any = None, **keywords: Any) -> Any:
    """`torchs` is the real `torch.compile`. `Module.compile` comes here too, with the module's way in as `model`."""
    if keywords.get("backend") not in (None, "inductor") or isinstance(model, type):
        return torchs(model, **keywords)
    if model is None:
        return functools.partial(compile_as_torch_would, torchs, **keywords)
    # The other keywords tune Dynamo, which does not run, or name what only a GPU's build has.
    kept: dict[str, Any] = {
        name: keywords[name] for name in ("fullgraph", "dynamic", "mode", "disable") if name in keywords
    }
    if isinstance(model, nn.Module) and not kept.get("disable"):
        return Optimized(model, kept)
    return compile(model, **kept)


class Optimized(nn.Module):
    """As torch's own, it holds the model as `_orig_mod`, so its checkpoints have the keys that they had before."""

    _keywords: dict[str, Any]
    _fast: Any

    def __init__(self, model: nn.Module, keywords: dict[str, Any]) -> None:
        vars(self).update(vars(nn.Module()), _keywords=keywords, _fast=None)
        del vars(self)["training"]  # It is the model's, which may be set directly.
        self._orig_mod = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fast(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = super().__getattr__("_orig_mod")
        return model if name == "_orig_mod" else getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_orig_mod":  # accelerate assigns it as it unwraps a model.
            vars(self)["_fast"] = compile(value, **self._keywords)
        if name in ("_orig_mod", "forward") or name in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            super().__delattr__(name)
        else:
            delattr(self._orig_mod, name)

    def __len__(self) -> int:
        return len(self._orig_mod)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Optimized, (self._orig_mod, self._keywords)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Libraries ask `isinstance` before they strip `_orig_mod`."""
        return optimized.torchs_class() or Optimized
