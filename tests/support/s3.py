"""A real S3 server for tests: SeaweedFS, on loopback. Import the fixtures `server` and `s3` to use it."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from orchestrator.cache.remote import Link

ACCESS_KEY, SECRET_KEY, READER_KEY = "orchestrate-test-key", "orchestrate-test-secret", "orchestrate-test-reader"
BUCKET = "cache"
NO_CLOUD = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9",
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:9",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}


class Server:
    def __init__(self, folder: Path) -> None:
        services = [f"{name}.port{grpc}" for name in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        self._ports = dict(zip(services, free_ports(len(services)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}], "actions": actions}
            for key, actions in ((ACCESS_KEY, ["Admin", "Read", "Write", "List"]), (READER_KEY, ["Read", "List"]))
        ]
        # For requests that a test's proxy has stripped of another cloud's credentials.
        identities.append({"name": "anonymous", "actions": ["Read", "Write", "List"]})
        (folder / "identities.json").write_text(json.dumps({"identities": identities}))
        flags = {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.preStopSeconds": 0,
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": "identities.json",
            **self._ports,
        }
        self.log = folder / "log"
        with self.log.open("wb") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def environment(self, prefix: str) -> dict[str, str]:
        """With a key and an endpoint given, obstore asks no metadata service for them."""
        return {
            "ORCHESTRATE_REMOTE": f"s3://{BUCKET}/{prefix}",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def wait_until_ready(self) -> None:
        """SeaweedFS creates the bucket on an administrator's first write, and stalls the next until it is 15 s old."""
        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        with pytest.MonkeyPatch.context() as patch:
            _forget_aws(patch)
            client = S3Store(
                BUCKET,
                endpoint=self.endpoint,
                access_key_id=ACCESS_KEY,
                secret_access_key=SECRET_KEY,
                client_options={"allow_http": True},
                retry_config={"max_retries": 0},
            )
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(BaseError, OSError):
                for name in ("first", "second"):
                    client.put(name, b"ready")
                return
            time.sleep(0.1)
        pytest.fail(f"SeaweedFS did not start:\n{self.log.read_text()[-2000:]}")

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="session")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH; conda-forge has it as seaweedfs")
    pytest.importorskip("obstore")
    started = Server(tmp_path_factory.mktemp("seaweedfs"))
    try:
        started.wait_until_ready()
        yield started
    finally:
        started.kill()


@pytest.fixture
def s3(server: Server, orchestrate: object, monkeypatch: pytest.MonkeyPatch) -> Iterator[Server]:
    """An empty remote, for this test and the processes that it starts."""
    _forget_aws(monkeypatch)
    for name, value in server.environment(os.urandom(8).hex()).items():
        monkeypatch.setenv(name, value)
    links, real_init = [], Link.__init__
    monkeypatch.setattr(Link, "__init__", lambda link, *args: real_init(link, *args) or links.append(link))
    yield server
    for link in links:
        link.close()  # Its watcher would otherwise go on asking, after the settings above are gone.


def _forget_aws(patch: pytest.MonkeyPatch) -> None:
    """No client sees the credentials of the person who runs the tests, or asks a cloud's metadata service for some."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        patch.delenv(name)
    for name, value in NO_CLOUD.items():
        patch.setenv(name, value)
