"""Makes obstore's clients. It reads `AWS_*` and `GOOGLE_*` itself; this adds what users of LoRAX and boto3 expect."""

import configparser
import functools
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from lorax_server.errors import UserError
from lorax_server.loader.address import Address

if TYPE_CHECKING:
    from obstore.store import GCSStore, S3Store

RETRIES: Final = 3
FIRST_PAUSE_SECONDS: Final = 0.25
SILENCE_SECONDS: Final = 20.0  # then the request is tried again
REQUEST_SECONDS: Final = 600.0
CLIENTS: Final = 64  # kept for their connections, and for the credentials that they have fetched

S3_ENDPOINTS: Final = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
# With any of these, obstore knows how to sign, and as with boto3 the credentials file is not read.
S3_IDENTITIES: Final = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE")
S3_KEYS: Final = ("access_key_id", "secret_access_key", "session_token")
GCLOUD_CREDENTIALS: Final = "~/.config/gcloud/application_default_credentials.json"
UNREAD_GOOGLE_CREDENTIALS: Final = (
    "external_account",
    "external_account_authorized_user",
    "impersonated_service_account",
)

Settings = tuple[tuple[str, Any], ...]


def store_for(address: Address, environment: Mapping[str, str]) -> "S3Store | GCSStore":
    config, options = _s3_settings(environment) if address.scheme == "s3://" else _gcs_settings(environment)
    options |= {"read_timeout": timedelta(seconds=SILENCE_SECONDS), "timeout": timedelta(seconds=REQUEST_SECONDS)}
    return _store(address.scheme, address.bucket, tuple(config.items()), tuple(options.items()))


@functools.lru_cache(CLIENTS)
def _store(scheme: str, bucket: str, config: Settings, options: Settings) -> "S3Store | GCSStore":
    try:
        from obstore.store import GCSStore, S3Store
    except ImportError:
        raise UserError("buckets are read by obstore, which is missing; install it, on Python 3.11 or newer") from None

    kind: Any = S3Store if scheme == "s3://" else GCSStore
    retries = {"max_retries": RETRIES, "backoff": {"init_backoff": timedelta(seconds=FIRST_PAUSE_SECONDS)}}
    try:
        return kind(bucket, config=dict(config), client_options=dict(options), retry_config=retries)
    except Exception:  # its message may quote a secret
        if scheme == "gs://":
            _refuse_unread_google_credentials()
        variables = "AWS_* and S3_ENDPOINT_URL" if scheme == "s3://" else "GOOGLE_*"
        raise UserError(f"the server's settings for {scheme} are incomplete or malformed; check {variables}") from None


def _refuse_unread_google_credentials() -> None:
    """Looks where obstore does, which is this process's own environment."""
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.path.expanduser(GCLOUD_CREDENTIALS)
    kind = None
    with suppress(OSError, ValueError, LookupError, TypeError):
        kind = json.loads(Path(path).read_bytes())["type"]
    if kind in UNREAD_GOOGLE_CREDENTIALS:
        raise UserError(
            f"the server's Google credentials file is of the kind `{kind}`, which obstore cannot read; set "
            "GOOGLE_APPLICATION_CREDENTIALS to a service account's key, or do without the file and use the pod's or "
            "instance's account"
        ) from None


def _s3_settings(environment: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    config: dict[str, Any] = {}
    endpoint = environment.get("S3_ENDPOINT_URL")
    if not endpoint and (account := environment.get("R2_ACCOUNT_ID")):
        endpoint, config["region"] = f"https://{account.strip()}.r2.cloudflarestorage.com", "auto"
    if endpoint := endpoint or next(filter(None, map(environment.get, S3_ENDPOINTS)), None):
        config["aws_endpoint_url_s3"] = endpoint = _checked_url(endpoint, "S3_ENDPOINT_URL or AWS_ENDPOINT_URL")
    if not any(map(environment.get, S3_IDENTITIES)):
        config |= _profile_keys(environment)
    for name in S3_KEYS:
        if value := environment.get(f"AWS_{name.upper()}"):
            config[name] = value.strip()  # a key that was put in a Secret with `echo` ends in a newline

    options: dict[str, Any] = {"allow_http": True} if endpoint and endpoint.startswith("http://") else {}
    if bundle := environment.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise UserError(f"the server's AWS_CA_BUNDLE cannot be read ({error.strerror}); check the path") from None
    return config, options


def _gcs_settings(environment: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    if not (endpoint := environment.get("GOOGLE_BASE_URL")):
        return {}, {}
    endpoint = _checked_url(endpoint, "GOOGLE_BASE_URL")
    return {"base_url": endpoint}, {"allow_http": endpoint.startswith("http://")}


def _checked_url(text: str, variable: str) -> str:
    url = text.strip().rstrip("/")
    if not url.startswith(("http://", "https://")) or " " in url:
        raise UserError(f"the server's {variable} is not a URL; start it with https:// or http://")
    return url


def _profile_keys(environment: Mapping[str, str]) -> dict[str, str]:
    """The keys that `aws configure` saved. They are read each time, since tools that renew them rewrite the file."""
    path = os.path.expanduser(environment.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    chosen, profiles = environment.get("AWS_PROFILE"), configparser.RawConfigParser(strict=False)
    try:
        profiles.read(path, encoding="utf-8-sig")
    except (configparser.Error, ValueError):
        raise UserError("the server's AWS credentials file is malformed; write it with `aws configure`") from None
    keys = {name: key for name in S3_KEYS if (key := profiles.get(chosen or "default", f"aws_{name}", fallback=None))}
    if chosen and not keys:
        raise UserError(
            "the server's AWS_PROFILE has no keys in the credentials file; "
            "start the server with the variables that `aws configure export-credentials --format env` prints"
        )
    return keys
