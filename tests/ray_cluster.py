"""Two Ray nodes on loopback. As a program, it prints their address and runs them until its stdin closes."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray would leave one in the user's home
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "PYTHONPATH": str(Path(__file__).parent.parent),  # workers import the tests' own jobs
}


@contextmanager
def ray_cluster():
    with (
        tempfile.TemporaryDirectory() as folder,  # short, since it will hold sockets
        subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | ENVIRONMENT | {"RAY_TMPDIR": folder},
        ) as process,
    ):
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, process.pid


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and statistics off, this server would contact the clouds' metadata addresses.
    assert Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    cluster = Cluster()
    try:
        node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80 * 2**20}
        cluster.add_node(**node, num_gpus=0, include_dashboard=False, no_monitor=True)
        cluster.add_node(**node, num_gpus=1)  # Ray takes its word for it
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main()
