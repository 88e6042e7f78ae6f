"""Servers with wire protocols on: in this process, which is quick, or as a process that can be killed."""

import gc
import re
from contextlib import contextmanager

from rsqldb_server.protocols.common.connection import FramedConnection
from rsqldb_server.server import serving
from tests.server.serving import Api, Process, until


@contextmanager
def wired(folder, *protocols, config=None, **flags):
    """An `Api` that also has `ports`, by protocol, and `store`. The data folder is `folder/d`."""
    if config:
        (folder / "server.toml").write_text(config)
    flags = {"port": 0, **{f"{name}_port": 0 for name in protocols}, **flags}
    with serving(folder / "d", config and folder / "server.toml", flags) as server:
        api = Api(server.url, server.service)
        api.ports, api.store = server.wire_ports, server.service.database.store
        with api.http:
            yield api


def server_side(client_socket):
    """The connection object that answers this socket, in a server of this process."""

    def find():
        connections = (each for each in gc.get_objects() if FramedConnection in type(each).__mro__)
        return next((each for each in connections if each.is_open and each.peer == client_socket.getsockname()), None)

    return until(find)


def until_stalled(connection):
    """Waits until the server has replies that it cannot send, and has stopped reading requests."""
    until(lambda: not connection.is_writable and not connection.transport.is_reading())


class WiredProcess(Process):
    """`rsqldb serve`, until `kill` or the end of a `with`. `ports` are by protocol, and by default any."""

    def __init__(self, folder, *protocols, config="", ports=None):
        ports = ports or dict.fromkeys(protocols, 0)
        (folder / "server.toml").write_text(config)
        options = [f"--{name}-port={port}" for name, port in ports.items()]
        super().__init__(folder, "--config", "server.toml", *options)
        found = re.findall(r"answering (\w+) clients on port (\d+)", self.log.read_text())
        self.ports = {name: int(port) for name, port in found}

    def kill(self):
        self.process.kill()
        self.process.wait()
