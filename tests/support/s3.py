"""The fixtures `server` and `s3`, which give a test a real S3 server on loopback. Import them to use them."""

import os
import shutil
from collections.abc import Iterator

import pytest

from orchestrator.cache.remote import Link
from scripts.seaweed import Server, serving


@pytest.fixture(scope="session")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH; conda-forge has it as seaweedfs")
    pytest.importorskip("obstore")
    with serving(tmp_path_factory.mktemp("seaweedfs")) as started:
        yield started


@pytest.fixture
def s3(server: Server, orchestrate: object, monkeypatch: pytest.MonkeyPatch) -> Iterator[Server]:
    """An empty remote, for this test and the processes that it starts."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in server.environment(os.urandom(8).hex()).items():
        monkeypatch.setenv(name, value)
    links, real_init = [], Link.__init__
    monkeypatch.setattr(Link, "__init__", lambda link, *args: real_init(link, *args) or links.append(link))
    yield server
    for link in links:
        link.close()  # Its watcher would otherwise go on asking, after the settings above are gone.
