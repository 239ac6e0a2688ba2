"""Inductor reads its kernels' templates as it is imported: up to torch 2.13, in the locale's encoding."""

import codecs
import contextlib
import locale
from pathlib import Path

from .patches import patched


def read_as_utf8() -> contextlib.AbstractContextManager[None]:
    """One of them is not ASCII, so under `LC_ALL=C PYTHONUTF8=0` the import would fail."""
    if codecs.lookup(locale.getpreferredencoding(False)).name == "utf-8":
        return contextlib.nullcontext()
    from torch._inductor import utils

    return patched(utils, "load_template", _load)


def _load(original: object, name: str, template_dir: Path) -> str:
    return (template_dir / f"{name}.py.jinja").read_text(encoding="utf-8")
