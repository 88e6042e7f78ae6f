"""Creates the S3 client for the storage engine and for file tables."""

import os
from datetime import timedelta
from typing import Any, NamedTuple


class S3Keys(NamedTuple):
    """Credentials. Without an access key, requests are not signed."""

    access_key: str | None
    secret_key: str | None
    session_token: str | None = None

    @staticmethod
    def from_environment() -> "S3Keys":
        return S3Keys(*map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")))


def region_of(region: str | None) -> str:
    return region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


def endpoint_of(endpoint: str | None, region: str | None) -> str:
    """The server to which requests go. A setting comes before the environment."""
    variable = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return (endpoint or variable or f"https://s3.{region_of(region)}.amazonaws.com").rstrip("/")


def open_bucket(
    bucket: str, endpoint: str | None, region: str | None, keys: S3Keys, timeout: timedelta, prefix: str | None = None
) -> Any:
    """An `obstore` client. Raises ImportError without that library."""
    from obstore.store import S3Store

    endpoint = endpoint_of(endpoint, region)
    config: Any = {"region": region_of(region), "endpoint": endpoint, "skip_signature": not keys.access_key}
    config["aws_endpoint_url_s3"] = endpoint  # The variable of this name would override `endpoint`.
    credential: Any = {
        "access_key_id": keys.access_key or "",
        "secret_access_key": keys.secret_key or "",
        "token": keys.session_token,
        "expires_at": None,
    }
    # With a provider, the client neither mixes in keys from the environment nor asks a metadata service.
    return S3Store(
        bucket,
        prefix=prefix,
        config=config,
        credential_provider=lambda: credential,
        client_options={"allow_http": endpoint.startswith("http:"), "timeout": timeout},
        retry_config={"max_retries": 3, "retry_timeout": timeout},
    )
