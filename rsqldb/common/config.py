"""Reads the config file."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rsqldb.common.errors import near_miss
from rsqldb_storage.common.quantities import size_bytes
from rsqldb_storage.errors import Error, SettingError
from rsqldb_storage.settings import StoreConfig

FILE_NAME = "rsqldb.toml"
MEMORY_LIMIT = "memory_limit"
_MIN_MEMORY_BYTES = 64 << 20
_SECTIONS = ("message_storage", "functions", "secrets", "server", "users")


class ConfigError(Error):
    """The config file cannot be used."""


@dataclass(frozen=True)
class Config:
    storage: StoreConfig = field(default_factory=StoreConfig)
    server: Mapping[str, Any] = field(default_factory=dict)
    """As written, like `users`. The server checks both."""
    users: Mapping[str, Any] = field(default_factory=dict, repr=False)
    file: Path | None = None
    function_modules: tuple[str, ...] = ()
    """The modules and packages from which a server may load Python functions."""
    secret_urls: Mapping[str, str] = field(default_factory=dict)
    """The environment variables that SQL which is sent to a server may use, each with the URL that may get it."""
    memory_limit_bytes: int | None = None


def load_config(file: Path | None, folder: Path | None) -> Config:
    """From the file that is named, or else from the data folder's own, if it has one."""
    if file is None:
        if folder is None or not (folder / FILE_NAME).exists():
            return Config()
        file = folder / FILE_NAME
    try:
        sections = tomllib.loads(file.read_text("utf-8-sig"))
        limit = sections.pop(MEMORY_LIMIT, None)
        for name, section in sections.items():
            if name not in _SECTIONS or not isinstance(section, dict):
                advice = near_miss(name, (*_SECTIONS, MEMORY_LIMIT)) or f"; the sections are {', '.join(_SECTIONS)}"
                raise SettingError(f"{name} is not a section of the config file{advice}")
        storage = StoreConfig.from_mapping(sections.get("message_storage", {}))
        return Config(
            storage,
            sections.get("server", {}),
            sections.get("users", {}),
            file,
            _function_modules(sections.get("functions", {})),
            _secret_urls(sections.get("secrets", {})),
            None if limit is None else memory_limit_bytes(limit),
        )
    except OSError as error:
        raise ConfigError(f"cannot read the config file {file}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, SettingError) as error:
        raise ConfigError(f"{file}: {error}") from None


def _secret_urls(section: Mapping[str, Any]) -> Mapping[str, str]:
    for name, url in section.items():
        if not isinstance(url, str) or "://" not in url:
            raise SettingError(
                f'[secrets] {name} must be the URL to which it may be sent, such as "https://example.com"'
            )
    return section


def memory_limit_bytes(limit: object) -> int:
    """From a number of bytes, or a size such as '2 GiB'."""
    try:
        limit_bytes = size_bytes(str(limit))
    except ValueError as wanted:
        raise SettingError(f"the memory limit must be {wanted}, not {limit!r}") from None
    if limit_bytes < _MIN_MEMORY_BYTES:
        raise SettingError(f"the memory limit must be at least {_MIN_MEMORY_BYTES >> 20} MiB, not {limit!r}")
    return limit_bytes


def _function_modules(section: Mapping[str, Any]) -> tuple[str, ...]:
    for key in section.keys() - {"modules"}:
        raise SettingError(f"[functions] has no setting {key}; it takes modules")
    modules = section.get("modules", [])
    if not (
        isinstance(modules, list) and all(part.isidentifier() for name in modules for part in str(name).split("."))
    ):
        raise SettingError('[functions] modules must be a list of names, such as ["pricing", "shop.rules"]')
    return tuple(map(str, modules))
