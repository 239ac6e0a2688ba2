"""What S3 needs beyond the `AWS_*` variables that obstore reads by itself: profiles, SSO, a proxy and the region."""

import contextlib
import os
import re
import urllib.error
import urllib.request
from datetime import timedelta
from typing import Any

# botocore renews temporary credentials that have under ten minutes left, so any that it hands out last this long.
_CREDENTIALS_LAST = timedelta(minutes=10)
_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_PROXY_OPTIONS = ("proxy_url", "proxy_ca_certificate", "proxy_excludes")


def store_options(patience: float) -> dict[str, Any]:
    """Keywords for obstore's `S3Store`."""
    options = {"disable_bulk_delete": True}  # Some servers lack `POST ?delete`, and we delete one blob at a time.
    return options | _from_profile(patience) if _uses_a_profile() else options


def client_options() -> dict[str, str]:
    """obstore ignores these variables once it is given any client options."""
    return {name: value for name in _PROXY_OPTIONS if (value := os.environ.get(f"AWS_{name.upper()}"))}


def wrong_region(error_text: str, options: dict[str, Any], patience: float) -> str | None:
    """If that is what obstore's error means, which region was asked and which one has the bucket."""
    if named := re.search(r"<Region>([a-z0-9-]{1,32})</Region>", error_text):
        right = named[1]
    elif "redirect without LOCATION" in error_text:
        right = _region_in_redirect(error_text, patience)
    else:
        return None
    asked = options.get("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    advice = f"set AWS_REGION={right}" if right else "set AWS_REGION to its own"
    return f"the bucket is not in region {asked or 'us-east-1'}; {advice}"


def _region_in_redirect(error_text: str, patience: float) -> str | None:
    """S3 names the region in a header that obstore drops. It gives the same header to a request with no credentials."""
    proxies = dict.fromkeys(("http", "https"), proxy) if (proxy := os.environ.get("AWS_PROXY_URL")) else None
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
    if url := re.search(r"Error performing [A-Z]+ (https?://[^\s@]+) ", error_text):
        with contextlib.suppress(OSError, ValueError):
            try:
                reply = opener.open(urllib.request.Request(url[1], method="HEAD"), timeout=patience)
            except urllib.error.HTTPError as redirect:
                reply = redirect
            with reply:
                if re.fullmatch(r"[a-z0-9-]{1,32}", region := reply.headers.get("x-amz-bucket-region", "")):
                    return str(region)
    return None


def _uses_a_profile() -> bool:
    """As with AWS's own tools, keys in the environment win. Without a profile, botocore's slow import is spared."""
    if os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true"):
        return False
    files = (os.path.expanduser(os.environ.get(name) or usual) for name, usual in _FILES.items())  # noqa: PTH111
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.isfile, files))


def _from_profile(patience: float) -> dict[str, Any]:
    try:
        import botocore.config
        import botocore.exceptions
        import botocore.session
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ModuleNotFoundError as error:
        raise OSError("an AWS profile needs boto3; install Orchestrate with its extra: orchestrate[s3]") from error

    session = botocore.session.Session()
    # For the calls to SSO and STS, which by default wait for minutes.
    session.set_default_client_config(
        botocore.config.Config(connect_timeout=patience, read_timeout=patience, retries={"max_attempts": 1})
    )
    try:
        provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_LAST)
        provider()  # Inside obstore, a failure would lose its type.
        options: dict[str, Any] = {"credential_provider": provider}
        if not os.environ.get("AWS_REGION") and (region := session.get_config_variable("region")):
            options["region"] = region
        has_endpoint = any(name.startswith("AWS_ENDPOINT") for name in os.environ)
        if not has_endpoint and (endpoint := session.get_scoped_config().get("endpoint_url")):
            options["endpoint"] = endpoint
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, ValueError) as error:
        kind = type(error).__name__  # Its text may quote what a credential process printed.
        advice = "run `aws sso login`" if re.search("SSO|Token", kind) else "see AWS_PROFILE"
        profile = session.profile or "default"
        raise OSError(f"the AWS profile {profile!r} gives no credentials: {kind}; {advice}") from None
    return options
