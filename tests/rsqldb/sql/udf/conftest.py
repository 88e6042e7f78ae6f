import sys

import pytest

import rsqldb


@pytest.fixture
def db():
    with rsqldb.connect() as connection:
        yield connection


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder for modules, which are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
