from contextlib import ExitStack, closing

import pytest

from tests.storage.brokers.rocketmq.access import open_adapter


@pytest.fixture
def connect():
    """Each adapter is as good as a process of its own."""
    with ExitStack() as stack:
        yield lambda address, **options: stack.enter_context(closing(open_adapter(address, **options)))
