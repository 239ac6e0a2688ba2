"""The files by which a CUDA toolkit and Triton are recognised."""

import sys


def install_toolkit(home, monkeypatch, include="include", triton="3.6.0"):
    for name in ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h"):
        (home / include / name).parent.mkdir(parents=True, exist_ok=True)
        (home / include / name).touch()
    (home / "triton.py").write_text(f"__version__ = '{triton}'\n")
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.syspath_prepend(home)
