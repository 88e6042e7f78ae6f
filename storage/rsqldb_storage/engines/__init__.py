"""The storage engines, by name. Other packages add theirs under the entry point group `rsqldb.storage_engines`.

An engine is a function `(context: EngineContext, *, its settings) -> Adapter`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from rsqldb_storage.adapter import Adapter, EngineContext
from rsqldb_storage.errors import SettingError
from rsqldb_storage.settings import BROKERS, check_known

ENTRY_POINT_GROUP = "rsqldb.storage_engines"
BUILT_IN = ("memory", "commitlog", "rocksdb", "mysql", "redis", "s3")


def check_engine_name(name: str) -> None:
    if name in BROKERS:
        raise SettingError(
            f"{name} is a broker, not a storage_type: give a table 'connector' = '{name}', "
            f'or set broker = "{name}://HOST:PORT" under [message_storage] for the whole database'
        )
    if name not in BUILT_IN:
        check_known("storage_type", name, [*BUILT_IN, *_added()])


def open_engine(name: str, context: EngineContext, settings: Mapping[str, Any]) -> Adapter:
    opener = _opener(name)
    parameters = list(inspect.signature(opener).parameters.values())[1:]
    section = f"[message_storage.{name}]"
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        for key in settings:
            check_known(f"{section} setting", key, [parameter.name for parameter in parameters])
    for parameter in parameters:
        value = settings.get(parameter.name, parameter.default)
        if value is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
            raise SettingError(f"the {name} engine needs `{parameter.name}` under {section} in the config file")
        if parameter.annotation in ("str", "str | None") and not isinstance(value, str | None):
            raise SettingError(f"`{parameter.name}` under {section} must be text in quotes")
    return opener(context, **settings)


def _opener(name: str) -> Callable[..., Adapter]:
    check_engine_name(name)
    try:
        opener: Callable[..., Adapter] = (
            import_module(f"{__name__}.{name}").open_engine if name in BUILT_IN else _added()[name].load()
        )
    except ModuleNotFoundError as error:
        extra = f"'rsqldb[{name}]'" if name in BUILT_IN else error.name
        raise SettingError(f"the {name} engine needs the package {error.name}: pip install {extra}") from None
    return opener


def _added() -> dict[str, Any]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
