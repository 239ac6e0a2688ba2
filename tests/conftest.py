import logging
import os
import signal

import pytest

pytest.register_assert_rewrite("support")
from support.ccache import _outputs, ccache  # noqa: E402, F401

# Tests run side by side with their own child processes, where OpenMP's busy waiting only steals time.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A shell starts a background job with Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch, tmp_path_factory):
    """No test sees the settings or the cache of the person who runs it."""
    for name in [name for name in os.environ if name.startswith("ORCHESTRATE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "xdg"))


@pytest.fixture(autouse=True)
def _no_structured_trace(monkeypatch):
    """pytest gives a handler to each logger that does not propagate, and with one here torch prints every graph."""
    logger = logging.getLogger("torch.__trace")
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "handlers", [])


@pytest.fixture
def training(orchestrate):
    """A fresh cache and a fixed seed."""
    import torch

    torch.manual_seed(0)
    return orchestrate


@pytest.fixture
def inference(training):
    """The same, with gradients off."""
    import torch

    with torch.no_grad():
        yield training
