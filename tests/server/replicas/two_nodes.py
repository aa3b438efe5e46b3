"""Runs a Ray cluster of two nodes on loopback until standard input closes. It prints the head's address.

The environment must be a `private_environment`. Each node claims one GPU, so that Ray assigns them.
"""

import sys

from ray.cluster_utils import Cluster

from vkinfer.server.replicas.cluster import without_api_server

node = {"num_cpus": 0, "num_gpus": 1, "resources": {"TPU": 0}, "dashboard_agent_listen_port": 0}
cluster = Cluster()
try:
    with without_api_server():
        cluster.add_node(**node, no_monitor=True, _system_config={"enable_metrics_collection": False})
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
