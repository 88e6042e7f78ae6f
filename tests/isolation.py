"""Keeps the tests on loopback: brokers and Ray would otherwise listen on every interface and call other hosts."""

import os
from contextlib import suppress

import pytest

from tools.brokers import namespace

_MARKS = ("brokers", "cluster")


def isolate():
    """Call it before any thread starts. xdist's workers find themselves in their parent's namespace."""
    with suppress(OSError):
        if not namespace.has_only_loopback():
            namespace.enter()


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_isolation():
    if not namespace.has_only_loopback():
        skip_or_fail("this test needs a network namespace: run it on Linux with iproute2, as root if need be")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if any(item.get_closest_marker(mark) for mark in _MARKS):
        require_isolation()
