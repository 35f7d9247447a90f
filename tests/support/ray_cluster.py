"""A real Ray cluster on loopback, with one process tree per node."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from tests.support.environment import REPOSITORY, build_environment

OFFLINE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes 127.0.0.1 the node's IP.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_enable_metrics_collection": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# These detect a dead node in 1 to 2 s instead of 20 s.
_FAST_HEALTH_CHECKS = {
    "RAY_health_check_period_ms": "300",
    "RAY_health_check_initial_delay_ms": "0",
}


@dataclass
class LocalRayCluster:
    address: str
    env: dict[str, str]
    nodes: list[subprocess.Popen]

    def list_processes(self, node_index):
        root = psutil.Process(self.nodes[node_index].pid)
        return [root, *root.children(recursive=True)]

    def kill_node(self, node_index):
        if self.nodes[node_index].poll() is None:
            for process in self.list_processes(node_index):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.nodes[node_index].communicate()


@contextmanager
def start_two_node_cluster(**env):
    # pytest's temporary paths exceed the length limit of Ray's Unix sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        cluster = LocalRayCluster(
            "",
            OFFLINE_ENVIRONMENT | _FAST_HEALTH_CHECKS | {"RAY_TMPDIR": temporary_directory} | env,
            [],
        )
        try:
            for _ in range(2):
                node = subprocess.Popen(
                    [sys.executable, "-m", "tests.support.ray_node", *cluster.address.split()],
                    cwd=REPOSITORY,
                    env=build_environment(**cluster.env),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                cluster.nodes.append(node)
                cluster.address = node.stdout.readline().strip()
                assert cluster.address.startswith("127.0.0.1:"), cluster.address
            yield cluster
        finally:
            for node_index in reversed(range(len(cluster.nodes))):
                cluster.kill_node(node_index)
