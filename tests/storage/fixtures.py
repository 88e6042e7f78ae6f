"""Fixtures for any test that runs on every engine: import `engine`, `servers` and `store_config` in a conftest.py."""

import os
from contextlib import ExitStack

import pytest

from rsqldb_storage.settings import StoreConfig
from tests.storage.servers import REMOTE_ENGINES, MissingServerError, Server

ENGINES = ["memory", "commitlog", "rocksdb", "mysql", "redis", "s3"]
DURABLE_ENGINES = ENGINES[1:]


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Gives an engine's server, which is started at its first use."""
    started = {}

    def server(engine):
        if engine not in started:
            try:
                started[engine] = stack.enter_context(Server(engine, tmp_path_factory.mktemp(engine)))
            except (MissingServerError, ModuleNotFoundError) as error:
                (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
        return started[engine]

    with ExitStack() as stack:
        yield server


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture
def store_config(engine, servers):
    """With the engine as the default. The commit log's segments are tiny, so that tests cross many."""
    engines = {"commitlog": {"segment_bytes": 4096}}
    if engine in REMOTE_ENGINES:
        engines[engine] = servers(engine).settings
    return StoreConfig(storage_type=engine, engines=engines)
