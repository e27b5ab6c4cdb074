"""Runs a Ray cluster on the loopback address until stdin closes.

The argument lists each node's number of GPUs, such as 0,0. The cluster needs ENVIRONMENT, and so
does every program that joins it.
"""

import secrets
import sys
from unittest import mock

ENVIRONMENT = {
    # On Linux too, this makes Ray use 127.0.0.1 and seek no route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_memory_monitor_refresh_ms": "0",
    "TPU_DEVICE_PLUGIN_ADDR": "",
}


def _skip_api_server(node, **options):
    node._webui_url = ""


def main():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, the API server asks cloud metadata
    # services who the host is.
    with mock.patch.object(Node, "start_api_server", _skip_api_server):
        cluster = Cluster()
        for num_gpus in sys.argv[1].split(","):
            cluster.add_node(
                node_ip_address="127.0.0.1",
                num_gpus=int(num_gpus),
                resources={"TPU": 0},  # Finding a TPU leads to a metadata service too.
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
            )
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    main()
