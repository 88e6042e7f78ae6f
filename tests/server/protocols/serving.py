"""Servers with wire protocols on: in this process, which is quick, or as a process that can be killed."""

import re
from contextlib import contextmanager

from rsqldb_server.server import serving
from tests.server.serving import Api, Process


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
