import logging
import os
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
from support.ccache import _outputs, ccache  # noqa: E402, F401

# Tests run side by side with their own child processes, where OpenMP's busy waiting only steals time.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A shell starts a background job with Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# `scripts/test --hypothesis-profile long` tries many more random programs.
settings.register_profile("short", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("long", settings.get_profile("short"), max_examples=1000)

# These start first, or one of two workers would be left with the last of them while the other has nothing to do.
_SLOWEST_FILES = """
    test_ray test_architectures test_step test_examples test_checks test_sharing test_training test_generation test_soak
    test_compile_command test_eager test_cures test_poptorch test_reuse test_collect test_check test_upgrade
    test_free_axes test_toolchain test_replay test_passes test_changes test_clouds test_remote test_forms test_configs
""".split()  # noqa: SIM905


def pytest_configure(config):
    settings.load_profile(config.getoption("hypothesis_profile") or "short")
    config.option.loadscopereorder = False  # pytest-xdist would start with the files that have the most tests.


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(_SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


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
