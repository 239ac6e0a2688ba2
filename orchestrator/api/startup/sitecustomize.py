"""`orchestrate run` puts this folder on the path, so that each Python process of the program starts here.

Nothing more is imported until the program imports torch. Then `torch.compile` is taken over.
"""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _AfterTorch:
    """A finder for `sys.meta_path` that lets the others find torch, and adds a step to its import."""

    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "torch" or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and importlib.util.find_spec("orchestrator"):  # The program may start a Python that lacks it.
            run_torch = spec.loader.exec_module

            def run_and_take_over(module: Any) -> None:
                run_torch(module)
                module.compile = _take_over_at_first_use(module.compile)

            spec.loader.exec_module = run_and_take_over
        return spec


def _take_over_at_first_use(torchs: Any) -> Any:
    """Orchestrate's own modules may be the ones that are importing torch, so they cannot be imported yet."""

    def compile(*args: Any, **kwargs: Any) -> Any:
        from orchestrator.api.takeover import compile_as_torch_would

        return compile_as_torch_would(torchs, *args, **kwargs)

    return compile


def _run_the_hidden_one() -> None:
    """This file hides any other of its name, such as the distribution's."""
    elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_one()
