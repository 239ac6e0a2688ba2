"""The pytest plugin, which installs with the package."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .timing.timeline import Timeline


@pytest.fixture
def orchestrate(tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch) -> "Timeline":
    """A fresh cache for this test and the processes that it starts, and the timeline of what happens in it."""
    # Imported here, since pytest loads this module for every project that has the package installed.
    from .cache.store import Cache
    from .timing.timeline import Timeline

    cache = Cache(tmp_path_factory.mktemp("orchestrate"))
    monkeypatch.setenv("ORCHESTRATE_CACHE_DIR", str(cache.root))
    monkeypatch.delenv("ORCHESTRATE_REMOTE", raising=False)
    # Precompiled headers depend on no model and take seconds, so the tests of a session share them.
    shared = tmp_path_factory.getbasetemp() / "orchestrate-toolchain"
    shared.mkdir(exist_ok=True)
    cache.make_folder(cache.home)
    cache.toolchains.symlink_to(shared)
    return Timeline(cache.root, cache.logs)
