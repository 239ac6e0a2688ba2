"""The remote tier against buckets as they really are: throttled, away for a while, elsewhere, and of other clouds.

Every request ends at a server on loopback, and every credential is a dummy.
"""

import base64
import contextlib
import hashlib
import hmac
import itertools
import json
import logging
import os
import random
import shutil
import subprocess
import time
import urllib.request
from collections import Counter
from email.utils import formatdate

import pytest
import torch
from support import models
from support.caching import acquire, files, key_of, run
from support.gateway import SLOW_DOWN, Answer, Request, gateway
from support.processes import wait_until

import orchestrator
from orchestrator.cache import outbox, remote, upkeep
from orchestrator.cache.remote import cloud, link
from orchestrator.cache.store import Cache
from orchestrator.timing.read import read_events
from scripts.seaweed import ACCESS_KEY, BUCKET, READER_KEY, SECRET_KEY, free_ports


@pytest.fixture
def through(s3, monkeypatch):
    """Call it with a function that answers each request. It makes a gateway the endpoint, and gives its address."""
    with contextlib.ExitStack() as stack:

        def start(answer, variable="AWS_ENDPOINT_URL"):
            monkeypatch.setenv(variable, endpoint := stack.enter_context(gateway(s3.endpoint, answer)))
            return endpoint

        yield start


@pytest.fixture
def outage(through, monkeypatch):
    """The server throttles every request until this list is cleared."""
    monkeypatch.setattr(link, "_PERSISTENCE", 0.1)
    monkeypatch.setattr(link, "_FIRST_REST", 3600)
    through(lambda request: down[0] if down else request.forward())
    down = [SLOW_DOWN]
    return down


def ask(machine, model="a"):
    cache = Cache(Cache().root / machine)
    return acquire(cache, model, remote=remote.connect(cache))


def as_a_new_process():
    remote.tier._link.cache_clear()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_32_machines_compile_once_although_a_fifth_of_the_replies_are_503(through):
    rng, throttled = random.Random(0), []

    def answer(request):
        if (draw := rng.random()) >= 0.2:
            return request.forward()
        if draw < 0.1:
            request.forward()  # It took effect all the same, as when a load balancer gives up.
        throttled.append(request.command)
        return SLOW_DOWN

    through(answer)
    run("""
        from orchestrator.cache import remote
        def on_machine(n):
            cache = Cache(Cache().root / str(n))
            acquire(cache, "a", lambda: time.sleep(2), remote.connect(cache))
        crowd(32, on_machine)
    """)
    events = [event for n in range(32) for event in read_events(Cache(Cache().root / str(n)).logs)]
    assert Counter(e.details["status"] for e in events if e.phase == "outcome") == {"compiled": 1, "loaded": 31}
    assert len(throttled) > 30


def test_a_server_that_has_answered_is_waited_for_longer(through, caplog, monkeypatch):
    assert ask("first") == "compiled"
    as_a_new_process()
    monkeypatch.setattr(cloud, "_PATIENCE", 2)
    through(lambda request: time.sleep(2.5 * request.path.endswith(".zip")) or request.forward())
    assert (ask("second"), warnings(caplog)) == ("loaded", [])


def test_a_holder_whose_renewals_are_slower_than_the_expiry_is_not_taken_over(through):
    def answer(request):
        time.sleep(1.5 * (request.command == "PUT" and "/leases/" in request.path))
        return request.forward()

    through(answer)
    statuses = run("""
        from orchestrator.cache import remote
        def on_machine(n):
            cache = Cache(Cache().root / str(n))
            tier = remote.Remote(cache, remote.connect(cache)._link, lease_expiry=1.0)
            os.write(1, acquire(cache, "a", lambda: time.sleep(5), tier).encode() + b" ")
        crowd(3, on_machine)
    """)
    assert sorted(statuses.split()) == ["compiled", "loaded", "loaded"]


def test_waiters_whose_entry_has_come_do_not_take_the_lease(through):
    through(Request.forward)
    run("""
        from orchestrator.cache import remote
        from orchestrator.cache.remote import lease
        waiting, real = multiprocessing.Semaphore(0), lease.Lease._has_expired
        def wait_for_the_rest():
            for _ in range(3):
                waiting.acquire()
        def on_machine(n):
            def has_expired(*arguments):
                lease.Lease._has_expired = real
                waiting.release()
                return real(*arguments)
            lease.Lease._has_expired = has_expired
            cache = Cache(Cache().root / str(n))
            acquire(cache, "a", wait_for_the_rest, remote.connect(cache))
        crowd(4, on_machine)
    """)
    events = [event for n in range(4) for event in read_events(Cache(Cache().root / str(n)).logs)]
    waits = [e.details for e in events if e.phase == "lock_wait" and e.details.get("remote")]
    assert sorted(wait.get("needless", False) for wait in waits) == [False, True, True, True]


@pytest.mark.parametrize("fault", [SLOW_DOWN, Answer(429), Answer(500), None], ids=["503", "429", "500", "dropped"])
def test_passing_faults_cost_no_warning_and_no_wait_for_ones_own_lease(through, caplog, fault):
    turns = itertools.count()

    def answer(request):
        real = request.forward()
        return real if request.command == "HEAD" or next(turns) % 2 else fault

    through(answer)
    assert [ask("first"), ask("second")] == ["compiled", "loaded"]
    assert warnings(caplog) == []


def test_delays_grow_and_differ_between_machines_with_one_seed(monkeypatch):
    def delays():
        def call():
            if len(slept) < 12:
                raise link.Busy

        slept = []
        monkeypatch.setattr(time, "sleep", slept.append)
        random.seed(0)
        link._backing_off(call)
        return slept

    first, second = delays(), delays()
    assert first != second
    assert first[0] <= 0.05 < max(first) <= 1.5


def test_a_live_process_uploads_when_the_remote_is_back(outage, caplog, monkeypatch):
    monkeypatch.setattr(link, "_FIRST_REST", 0.05)
    assert [ask("first", model) for model in "ab"] == ["compiled"] * 2
    waiting = Cache(Cache().root / "first").outbox
    assert len(files(waiting)) == 2
    outage.clear()
    wait_until(lambda: not files(waiting))
    assert [ask("second", model) for model in "ab"] == ["loaded"] * 2
    [warning] = warnings(caplog)
    assert "HTTP 503 SlowDown" in warning


def test_a_later_process_uploads_even_if_it_only_hits(outage, inference, tmp_path):
    model, x = models.mlp(), torch.randn(2, 4)
    assert models.statuses(models.checked(model, x)) == ["compiled"]
    outage.clear()
    as_a_new_process()
    assert models.statuses(models.checked(model, x)) == ["loaded"]
    wait_until(lambda: not files(Cache().outbox))
    assert orchestrator.compile(model, cache_dir=tmp_path, on_miss="error").prepare(x).status == "loaded"


def test_the_command_sends_the_outbox_before_it_ends(outage):
    acquire(Cache(), "a", remote=remote.connect(Cache()))
    outage.clear()
    as_a_new_process()
    assert orchestrator.compile_all([]) == []
    assert ask("second") == "loaded"


def test_the_outbox_keeps_only_what_can_still_be_sent(outage, monkeypatch):
    cache, url = Cache(), os.environ["ORCHESTRATE_REMOTE"]
    for model in "abc":
        acquire(cache, model, remote=remote.connect(cache))
    outage.clear()
    as_a_new_process()
    monkeypatch.setenv("ORCHESTRATE_REMOTE", f"{url}-other")
    outbox.send(cache, wait=True)
    damaged, evicted, _ = outbox.notes(cache, url)
    damaged.write_text("../../elsewhere")
    cache.discard(cache.entries / evicted.read_text().split(".")[1])
    monkeypatch.setenv("ORCHESTRATE_REMOTE", url)
    outbox.send(cache, wait=True)
    assert files(cache.outbox) == []
    assert sorted(ask("second", model) for model in "abc") == ["compiled", "compiled", "loaded"]


def test_wrong_credentials_lose_no_note_and_an_entry_that_is_too_large_holds_up_no_other(outage, through, monkeypatch):
    cache, url = Cache(), os.environ["ORCHESTRATE_REMOTE"]
    for model in "ab":
        acquire(cache, model, remote=remote.connect(cache))
    outage.clear()
    as_a_new_process()
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "misspelt")
        outbox.send(cache, wait=True)
        as_a_new_process()
    assert len(outbox.notes(cache, url)) == 2
    through(
        lambda request: Answer(413) if request.command == "PUT" and key_of("a") in request.path else request.forward()
    )
    outbox.send(cache, wait=True)
    assert (files(cache.outbox), remote.connect(cache)._link.is_paused(), ask("second", "b")) == ([], False, "loaded")


def test_a_reader_keeps_no_outbox_and_clear_empties_one(outage, monkeypatch):
    acquire(cache := Cache(), "a", remote=remote.connect(cache))
    upkeep.clear(cache)
    assert files(cache.root) == []
    outage.clear()
    as_a_new_process()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER_KEY)
    assert acquire(cache, "a", remote=remote.connect(cache)) == "compiled"
    assert files(cache.outbox) == []


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (Answer(301, headers=(("x-amz-bucket-region", "eu-west-1"),)), "set AWS_REGION=eu-west-1"),
        (Answer(301), "set AWS_REGION to its own"),
        (Answer(400, b"<Error><Region>eu-west-1</Region></Error>"), "set AWS_REGION=eu-west-1"),
    ],
)
def test_a_wrong_region_is_named(through, caplog, monkeypatch, answer, advice):
    through(lambda request: answer)
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert ask("first") == "compiled"
    [warning] = warnings(caplog)
    assert f"the bucket is not in region us-west-2; {advice}" in warning


def test_a_proxy_is_used_and_a_server_needs_no_bulk_delete(through, caplog):
    methods = set()
    through(lambda request: methods.add(request.command) or request.forward(), "AWS_PROXY_URL")
    assert [ask("first"), ask("second")] == ["compiled", "loaded"]
    assert (methods, warnings(caplog)) == ({"GET", "PUT", "DELETE"}, [])


@pytest.fixture
def aws_folder(s3, monkeypatch, tmp_path):
    """An empty ~/.aws, and no keys in the environment."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws/sso/cache").mkdir(parents=True)
    return tmp_path / ".aws"


# botocore settles on its folder for tokens as it is imported, so these run in a process of their own.
TWO_MACHINES = """
    import logging
    from orchestrator.cache import remote
    logging.basicConfig(stream=sys.stdout)
    for cache in (Cache(Cache().root / name) for name in "xy"):
        print(acquire(cache, "a", remote=remote.connect(cache)))
"""


@pytest.mark.parametrize("profile", ["default", "builder"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(aws_folder, through, monkeypatch, profile):
    signatures = []
    endpoint = through(lambda request: signatures.append(request.headers["Authorization"]) or request.forward())
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.setenv("AWS_PROXY_URL", endpoint)  # If the profile's endpoint were missed, nothing would leave.
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}"
    (aws_folder / "credentials").write_text(f"[{profile}]\n{keys}")
    (aws_folder / "config").write_text(f"[profile {profile}]\nregion = eu-north-1\nendpoint_url = {endpoint}")
    assert run(TWO_MACHINES).split() == ["compiled", "loaded"]
    assert all(f"Credential={ACCESS_KEY}/" in text and "/eu-north-1/s3/" in text for text in signatures)


def test_sso_works_after_a_login_and_asks_for_one_before(aws_folder, through, monkeypatch):
    def portal(request):
        assert request.headers["x-amz-sso_bearer_token"] == "dummy"
        role = {"accessKeyId": ACCESS_KEY, "secretAccessKey": SECRET_KEY, "sessionToken": "", "expiration": 4e12}
        return Answer(200, json.dumps({"roleCredentials": role}).encode())

    through(portal, "AWS_ENDPOINT_URL_SSO")
    monkeypatch.setenv("AWS_PROFILE", "work")
    (aws_folder / "config").write_text(
        "[profile work]\nsso_session = firm\nsso_account_id = 1\nsso_role_name = Builder\n"
        "[sso-session firm]\nsso_region = us-east-1\nsso_start_url = http://127.0.0.1:9"
    )
    assert "the AWS profile 'work' gives no credentials: SSOTokenLoadError; run `aws sso login`" in run(TWO_MACHINES)
    token = aws_folder / f"sso/cache/{hashlib.sha1(b'firm').hexdigest()}.json"
    token.write_text(json.dumps({"accessToken": "dummy", "expiresAt": "2099-01-01T00:00:00Z"}))
    assert run(TWO_MACHINES.replace('"xy"', '"vw"')).split() == ["compiled", "loaded"]


def test_a_profile_that_does_not_exist_is_named(aws_folder, caplog, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    assert ask("first") == "compiled"
    [warning] = warnings(caplog)
    assert "'misspelt' gives no credentials: ProfileNotFound" in warning


def assert_a_fleet_shares_one_compile():
    output = run("""
        import logging
        from orchestrator.cache import remote
        logging.basicConfig(stream=sys.stdout)
        logging.getLogger("orchestrator").addFilter(lambda record: not record.msg.startswith("waiting"))
        def on_machine(n):
            cache = Cache(Cache().root / str(n))
            os.write(1, acquire(cache, "a", lambda: time.sleep(0.5), remote.connect(cache)).encode() + b" ")
        crowd(4, on_machine)
        print(*remote.connect(Cache())._link.list("v1/leases"))
    """)
    assert sorted(output.split()) == ["compiled", "loaded", "loaded", "loaded"], output


def test_gs_through_a_gateway_that_speaks_googles_xml_api(through, monkeypatch):
    """That API is S3's, but for the credentials and the header of a conditional create."""

    def translate(request):
        del request.headers["Authorization"]
        if request.headers["x-goog-if-generation-match"] == "0":
            request.headers["If-None-Match"] = "*"
        return request.forward()

    account = {"gcs_base_url": through(translate, "GOOGLE_BASE_URL"), "disable_oauth": True}
    blanks = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account | blanks))
    monkeypatch.setenv("ORCHESTRATE_REMOTE", f"gs://{BUCKET}/{os.urandom(8).hex()}")
    assert_a_fleet_shares_one_compile()


@pytest.mark.skipif(not shutil.which("azurite-blob"), reason="needs Microsoft's emulator: npm install -g azurite")
def test_az_against_azurite(s3, monkeypatch, tmp_path):
    account, key, (port,) = "dummy", base64.b64encode(b"dummy").decode(), free_ports(1)
    endpoint = f"http://127.0.0.1:{port}/{account}"

    def has_made_the_container():
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = [f"{name}:{value}" for name, value in headers.items()]
        signed = "\n".join(["PUT", *[""] * 11, *lines, f"/{account}/{account}/{BUCKET}", "restype:container"])
        signature = base64.b64encode(hmac.digest(b"dummy", signed.encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {account}:{signature}"
        request = urllib.request.Request(f"{endpoint}/{BUCKET}?restype=container", headers=headers, method="PUT")
        with contextlib.suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status == 201

    for name, value in {"ACCOUNT_NAME": account, "ACCOUNT_KEY": key, "ENDPOINT": endpoint}.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    monkeypatch.setenv("AZURITE_ACCOUNTS", f"{account}:{key}")
    monkeypatch.setenv("ORCHESTRATE_REMOTE", f"az://{BUCKET}/prefix")
    flags = ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    with subprocess.Popen(["azurite-blob", *flags], cwd=tmp_path) as emulator:
        try:
            wait_until(has_made_the_container)
            assert_a_fleet_shares_one_compile()
        finally:
            emulator.kill()
