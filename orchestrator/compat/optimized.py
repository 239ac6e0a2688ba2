"""The class of what `torch.compile` makes of a module."""

import sys


def torchs_class() -> type | None:
    """None until Dynamo has been imported, before which nobody can ask about it."""
    return getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)
