"""A server through all its roles."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rsqldb_server.server import Server, serving


def serve_in_each_role(
    data: Path | None, config_file: Path | None, flags: Mapping[str, Any], run: Callable[[Server], bool]
) -> None:
    """Open the server anew, on the same ports, for as long as `run` ends with True.

    So nothing that it has cached or started as a follower is left when it leads, or the other way round.
    """
    while True:
        with serving(data, config_file, flags) as server:
            if not run(server):
                return
        ports = {f"{protocol}_port": port for protocol, port in server.wire_ports.items()}
        flags = {**flags, **ports, "port": int(server.url.rpartition(":")[2])}
