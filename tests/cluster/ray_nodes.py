"""Ray nodes that ask nothing of the world outside.

By default Ray reports usage, probes the clouds' metadata addresses, and finds its own address by way of a public one.
"""

import secrets
import sys
from pathlib import Path

PORT = 6379
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",  # Or else a busy machine starves the workers.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
"""For every process that joins. Told that it is no cluster, a process takes loopback where it would look further."""

_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts import scripts

own_address = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: own_address
scripts.main()
"""


def start_command(own_address, cpus, home, temporary, head_address=None):
    """`ray start`, which runs until it is killed. `home` must be its HOME, and `temporary` a short path."""
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")  # Where there is one, no metadata address is probed.
    role = (
        [f"--address={head_address}:{PORT}"]
        if head_address
        else ["--head", f"--port={PORT}", "--include-dashboard=false"]
    )
    return [
        *(sys.executable, "-c", _START, own_address, "start", "--block", "--disable-usage-stats", *role),
        *(f"--node-ip-address={own_address}", f"--num-cpus={cpus}", "--num-gpus=0", f"--temp-dir={temporary}"),
        f"--object-store-memory={80 << 20}",
    ]
