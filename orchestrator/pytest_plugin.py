"""The pytest plugin, which installs with the package."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .cache.store import Cache
    from .timing.timeline import Timeline


@pytest.fixture(scope="session")
def orchestrate_cache(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Cache]:
    """Makes an empty cache, in the given folder or a new one, for a fixture that outlasts one test.

    Precompiled headers depend on no model and take seconds, so all the caches of a session share them.
    """
    # Imported here, since pytest loads this module for every project that has the package installed.
    from .cache.store import Cache

    base = tmp_path_factory.getbasetemp()
    # Each of pytest-xdist's workers has a folder inside the session's.
    headers = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "orchestrate-toolchain"
    headers.mkdir(exist_ok=True)

    def make(folder: Path | None = None) -> Cache:
        cache = Cache(folder or tmp_path_factory.mktemp("orchestrate"))
        cache.make_folder(cache.home)
        cache.toolchains.symlink_to(headers)
        return cache

    return make


@pytest.fixture
def orchestrate(orchestrate_cache: Callable[..., Cache], monkeypatch: pytest.MonkeyPatch) -> Timeline:
    """A fresh cache for this test and the processes that it starts, and the timeline of what happens in it."""
    from .timing.timeline import Timeline

    cache = orchestrate_cache()
    monkeypatch.setenv("ORCHESTRATE_CACHE_DIR", str(cache.root))
    monkeypatch.delenv("ORCHESTRATE_REMOTE", raising=False)
    return Timeline(cache.root, cache.logs)
