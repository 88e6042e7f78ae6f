"""Imports the code behind `module.function`."""

import importlib
import sys
import threading
from collections.abc import Sequence
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from rsqldb.common.errors import SqlError, near_miss

_APART = "_rsqldb_folder_"
_lock = threading.RLock()


def split_path(path: str) -> tuple[str, str]:
    parts = path.split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise SqlError(f"a function is named as 'module.function', and not as '{path:.100}'")
    return ".".join(parts[:-1]), parts[-1]


def folder_with(path: str, folders: Sequence[Path]) -> str | None:
    """The first of the folders that holds the module. A folder of data that has its name does not count."""
    importlib.invalidate_caches()
    module, _ = split_path(path)
    for folder in folders:
        place = folder.joinpath(*module.split("."))
        if place.with_suffix(".py").is_file() or (place / "__init__.py").is_file():
            return str(folder)
    return None


def load(path: str, folder: str | None, allowed: Sequence[str] | None) -> Any:
    """`allowed` are the modules and packages that it may come from, or None for any."""
    module_name, name = split_path(path)
    is_private = any(part.startswith("_") for part in path.split(".")[1:])
    if allowed is not None and (is_private or not _is_within(module_name, allowed)):
        raise _refusal(path)
    try:
        module = _import(module_name, folder)
    except (Exception, SystemExit) as error:
        raise SqlError(f"cannot import {module_name}: {type(error).__name__}: {error}") from None
    if not hasattr(module, name):
        raise SqlError(f"the module {module_name} has no {name}{near_miss(name, dir(module))}")
    code = getattr(module, name)
    # What an allowed module has merely imported is not allowed by that.
    home = getattr(code, "__module__", None) or ""
    if allowed is not None and not _is_within(home.partition(".")[2] if home.startswith(_APART) else home, allowed):
        raise _refusal(path)
    return code


def _is_within(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _refusal(path: str) -> SqlError:
    return SqlError(f"this server may not load {path}; its config file lists what it may under [functions] modules")


def _import(name: str, folder: str | None) -> ModuleType:
    with _lock:
        importlib.invalidate_caches()
        top = name.partition(".")[0]
        if folder is None or (own := PathFinder.find_spec(top, [folder])) is None:
            return importlib.import_module(name)
        if folder not in sys.path:
            sys.path.append(folder)  # So that it finds the modules beside it.
        usual = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        if usual is not None and usual.origin == own.origin and own.origin is not None:
            return importlib.import_module(name)
        return importlib.import_module(f"{_package_for(folder)}.{name}")


def _package_for(folder: str) -> str:
    """The name means another module elsewhere, such as beside another script, so the folder becomes a package."""
    name = _APART + sha256(folder.encode(errors="replace")).hexdigest()[:12]
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        sys.modules[name].__path__ = [folder]
    return name
