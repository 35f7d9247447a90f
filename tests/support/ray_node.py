"""One loopback-only Ray node: `python -m tests.support.ray_node [HEAD]`.

It prints the cluster's address, and runs until its stdin closes.
"""

import sys

from ray._private import ray_constants
from ray._private.node import Node
from ray._private.parameter import RayParams


class NodeWithoutApiServer(Node):
    """Omits the API server, which queries cloud metadata addresses and sends a usage report even
    when the dashboard and usage statistics are disabled.
    """

    def start_api_server(self, **_options):
        self._webui_url = ""


if __name__ == "__main__":
    assert not ray_constants.ENABLE_RAY_CLUSTER, (
        "ENABLE_RAY_CLUSTER must be off, or Ray probes the network"
    )
    head_address = sys.argv[1] if sys.argv[1:] else None
    parameters = RayParams(
        gcs_address=head_address,
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # TPU detection would query the GCE metadata server.
        object_store_memory=100 * 1024**2,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    node = NodeWithoutApiServer(parameters, head=head_address is None)
    print(node.gcs_address, flush=True)
    sys.stdin.read()
