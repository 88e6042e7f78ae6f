"""The other cluster tests prove nothing unless a cut really cuts, and a kill really kills."""

import signal
import socket
import sys

import pytest

from tests.cluster.network import wait_until

pytestmark = pytest.mark.cluster

GREETER = """
import socket
server = socket.create_server(("", 7000))
while True:
    server.accept()[0].send(b"!")
"""
CALLER = "import socket, sys; assert socket.create_connection((sys.argv[1], 7000), float(sys.argv[2])).recv(1)"


def greets(host, timeout_s=0.3):
    """A short time-out can only show that it does not."""
    try:
        with socket.create_connection((host.address, 7000), timeout_s) as connection:
            return connection.recv(1) == b"!"
    except OSError:
        return False


def start_greeter(host):
    process = host.start(sys.executable, "-S", "-c", GREETER)
    wait_until(lambda: greets(host), "the greeter")
    return process


def test_a_cut_parts_two_hosts_until_it_is_mended(network):
    a, b = network.add_host("a"), network.add_host("b")
    start_greeter(a)
    assert b.run("ip", "route").stdout.split()[:3] == ["10.77.0.0/24", "dev", "eth0"]
    network.cut(a)
    assert "timed out" in b.run(sys.executable, "-S", "-c", CALLER, a.address, 0.5, check=False).stderr
    assert greets(a, 60)
    network.mend(a)
    b.run(sys.executable, "-S", "-c", CALLER, a.address, 60)


def test_a_host_pauses_dies_and_boots_again(network):
    host = network.add_host("a")
    process = start_greeter(host)
    host.pause()
    assert not greets(host)
    host.resume()
    wait_until(lambda: greets(host), "the host to wake")
    host.pause()
    host.kill()
    assert process.poll() == -signal.SIGKILL
    assert not greets(host)
    host.boot()
    start_greeter(host).kill()
    assert not greets(host)
