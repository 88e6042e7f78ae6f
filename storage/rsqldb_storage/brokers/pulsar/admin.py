"""A client of Pulsar's admin API.

It needs only the rights to produce and consume, except to create or delete topics.
"""

import ssl
from typing import Any

import httpx

from rsqldb_storage.brokers.pulsar.options import Options
from rsqldb_storage.errors import AccessError, BrokerDownError, SettingError, UnknownTopicError

_MAX_REDIRECTS = 8


class ConflictError(SettingError):
    """The thing to be created exists already."""


class PulsarAdmin:
    """Makes the HTTP calls of the admin API."""

    def __init__(self, options: Options) -> None:
        self._options = options
        try:
            trusted = ssl.create_default_context(cafile=options.ca_file)
        except ssl.SSLError:
            raise SettingError(f"'tls.ca-file' is {options.ca_file!r}, which holds no certificate in PEM") from None
        headers = {"Authorization": f"Bearer {options.token}"} if options.token else {}
        self._http = httpx.Client(headers=headers, verify=trusted, timeout=options.timeout_s, trust_env=False)

    def call(self, method: str, path: str, body: object = None) -> Any:
        """`path` starts with the name of a topic or a partition, or is empty for the namespace."""
        namespace, path = self._options.split(path)
        url = f"{self._options.admin_url}/admin/v2/persistent/{namespace}/{path}".rstrip("/")
        where = f"Pulsar's admin API at {self._options.admin_url}"
        try:
            reply = self._follow(method, httpx.URL(url), body)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise AccessError(f"{where} has a certificate that is not trusted; see 'tls.ca-file'") from None
            raise BrokerDownError(f"{where} ('admin-url') does not answer: {error}") from None
        if not reply.is_success:
            raise self._refusal(where, namespace, path.partition("/")[0].partition("?")[0], reply)
        try:
            return reply.json() if reply.content else None
        except ValueError:
            raise SettingError(f"{self._options.admin_url} is not Pulsar's admin API; set 'admin-url'") from None

    def close(self) -> None:
        self._http.close()

    def _follow(self, method: str, url: httpx.URL, body: object) -> httpx.Response:
        """Follows a redirect to the broker that owns the topic. httpx would drop the token on the way."""
        for _ in range(_MAX_REDIRECTS):
            reply = self._http.request(method, url, json=body)
            if reply.next_request is None or reply.next_request.url.scheme not in ("https", url.scheme):
                break
            url = reply.next_request.url
        return reply

    def _refusal(self, where: str, namespace: str, topic: str, reply: httpx.Response) -> Exception:
        try:
            reason = str(reply.json()["reason"]).strip()[:300]
        except (ValueError, KeyError, TypeError):
            reason = f"{reply.status_code} {reply.reason_phrase}"
            if reply.status_code == 404:  # Which says nothing about the topic.
                return BrokerDownError(f"{where} is still starting, or 'admin-url' is wrong: {reason}")
        subject = f"'{namespace}/{topic}'"
        match reply.status_code:
            case 401 | 403:
                advice = "the 'token' is wrong, or lacks a right" if self._options.token else "set 'token'"
                return AccessError(f"{where} refuses access to {subject}: {advice} ({reason})")
            case 404 if reason.startswith(("Namespace", "Tenant", "Policies")):
                return SettingError(f"{where} has no namespace '{namespace}'")
            case 404:
                return UnknownTopicError(f"{where} does not have {subject}: {reason}")
            case 409:
                return ConflictError(f"{where} has {subject} already: {reason}")
            case 400 | 405 | 406 | 422:
                return SettingError(f"{where} refuses a request about {subject}: {reason}")
        return BrokerDownError(f"{where} cannot serve {subject} now: {reason}")
