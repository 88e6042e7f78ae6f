from tests.storage.fixtures import engine, servers, store_config  # noqa: F401
