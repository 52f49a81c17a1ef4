"""One Ray node, until it is killed. `ray start` would not join a head that is bound to loopback."""

import json
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address

if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        object_store_memory=100 * 2**20,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
        **options,
    )
    head = "gcs_address" not in options
    # Any other kind of head tells Ray's makers that its usage statistics are off.
    node = Node(parameters, head=head, ray_init_cluster=head)
    if head:  # as `ray start` does, or a submitted job would pick any of the clusters that are running
        write_ray_address(node.gcs_address, options["temp_dir"])
    print(
        "started",
        json.dumps({"address": node.gcs_address, "id": node.node_id, "dashboard": node.webui_url}),
        flush=True,
    )
    signal.pause()
