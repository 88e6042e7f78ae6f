"""A client of the schema registry's REST API."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx

from rsqldb_engine.core.errors import JobError
from rsqldb_engine.formats.confluent import CREDENTIAL_SOURCES, SUBJECT, TOKEN, URL, USER_INFO, registry_urls
from rsqldb_engine.formats.options import choice
from rsqldb_engine.formats.protocols import FormatError

_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_SCHEMA_NOT_FOUND = 40403
_TIMEOUT_S = 10
_PAUSES_S = (0, 0.25, 1)
_MAX_REFERENCES = 200


class RegistryError(JobError):
    """The registry cannot be reached or refuses a request. No message is to blame, so none is rejected."""


@dataclass(frozen=True)
class RegisteredSchema:
    kind: str
    """AVRO, PROTOBUF or JSON."""
    text: str
    references: tuple[tuple[str, str], ...] = ()
    """The name and text of each schema that it refers to, each after those that it needs."""


class SchemaRegistry:
    """It connects at first use, and follows no redirect: SQL that is sent to a server may reach only allowed hosts."""

    def __init__(self, options: Mapping[str, str], prefix: str) -> None:
        for name, sources in CREDENTIAL_SOURCES.items():
            choice(options, f"{prefix}.{name}", sources)
        self._urls = [_parse_url(text, f"{prefix}.{URL}") for text in registry_urls(options, prefix)]
        self._subject_option, self._subject = f"{prefix}.{SUBJECT}", options.get(f"{prefix}.{SUBJECT}")
        self._headers = {"Accept": f"{_MEDIA_TYPE}, application/json", "Content-Type": _MEDIA_TYPE}
        if (token := options.get(f"{prefix}.{TOKEN}")) is not None:
            if not (token.strip() and token.isascii() and token.isprintable()):
                raise FormatError(f"'{prefix}.{TOKEN}' must be one line of ASCII.")
            self._headers["Authorization"] = f"Bearer {token.strip()}"
        user, _, password = options.get(f"{prefix}.{USER_INFO}", "").partition(":")
        self._login = (user, password) if user else None

    @staticmethod
    def of(options: Mapping[str, str], prefix: str) -> "SchemaRegistry | None":
        return SchemaRegistry(options, prefix) if registry_urls(options, prefix) else None

    def schema(self, schema_id: int) -> RegisteredSchema | None:
        """None if the registry has no such id."""
        reply = self._request("GET", f"schemas/ids/{schema_id}")
        if reply is None:
            return None
        references: dict[str, str] = {}
        try:
            self._resolve(reply.get("references") or (), references, set())
            return RegisteredSchema(
                str(reply.get("schemaType") or "AVRO"), str(reply["schema"]), tuple(references.items())
            )
        except (KeyError, TypeError):
            raise RegistryError(f"{self} did not answer with the schema of id {schema_id}") from None

    def register(self, kind: str, text: str) -> int:
        """The schema's id. Registering it again changes nothing."""
        if not self._subject:
            raise FormatError(f"To register a schema, set '{self._subject_option}'.")
        reply = self._request(
            "POST", f"subjects/{_segment(self._subject)}/versions", {"schemaType": kind, "schema": text}
        )
        match reply:
            case {"id": int(schema_id)} if 0 <= schema_id < 2**31:
                return schema_id
        raise RegistryError(f"{self} gave no id for the subject '{self._subject}'")

    def __str__(self) -> str:
        return f"the schema registry at {self._urls[0].copy_with(userinfo=b'')}"

    def _resolve(self, wanted: Sequence[Mapping[str, Any]], found: dict[str, str], seen: set[str]) -> None:
        for reference in wanted:
            if (name := str(reference["name"])) in seen:
                continue
            seen.add(name)
            if len(seen) > _MAX_REFERENCES:
                raise RegistryError(f"{self} has a schema with more than {_MAX_REFERENCES} references")
            subject, version = _segment(reference["subject"]), _segment(reference["version"])
            reply = self._request("GET", f"subjects/{subject}/versions/{version}?deleted=true") or {}
            self._resolve(reply.get("references") or (), found, seen)
            found[name] = str(reply["schema"])

    def _request(self, method: str, path: str, body: object = None) -> dict[str, Any] | None:
        response = self._send(method, path, body)
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            reply = {"message": response.reason_phrase}
        if response.is_success:
            return reply
        if reply.get("error_code") == _SCHEMA_NOT_FOUND:
            return None
        reason = str(reply.get("message"))[:500]
        raise RegistryError(f"{self} refused {method} /{path} with status {response.status_code}: {reason}")

    def _send(self, method: str, path: str, body: object) -> httpx.Response:
        failure = ""
        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            for url in self._urls:
                address = f"{str(url).rstrip('/')}/{path}"
                try:
                    response = httpx.request(
                        method, address, json=body, headers=self._headers, auth=self._login, timeout=_TIMEOUT_S
                    )
                except httpx.RequestError as error:
                    failure = str(error) or type(error).__name__
                    continue
                if not response.is_server_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                    return response
                failure = f"status {response.status_code}"
        raise RegistryError(f"{self} cannot be reached: {failure}")


def _parse_url(text: str, option: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or "?" in text or "#" in text:
        raise FormatError(f"'{option}' must be the registry's address, such as 'http://localhost:8081'.")
    return url


def _segment(name: object) -> str:
    """Escaped as one segment of a path. Dots alone would lead out of it."""
    escaped = quote(str(name), safe="")
    return escaped if escaped.strip(".") else escaped.replace(".", "%2E")
