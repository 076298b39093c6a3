"""loopback_cluster.py DIRECTORY [HIDDEN...]: a Ray head without CPUs, and two nodes that can't read the HIDDEN paths.

It prints its address and the nodes' process ids, and runs until it is killed.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys

from ray.cluster_utils import Cluster

CLONE_NEWNS = 0x20000
NODE_OPTIONS = {"object_store_memory": 10**8, "dashboard_agent_listen_port": 0}

directory, *hidden_paths = sys.argv[1:]
cluster = Cluster()
health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=health_check_config, **NODE_OPTIONS)
if hidden_paths:
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
for path in hidden_paths:
    subprocess.run(["mount", "-t", "tmpfs", "none", path], check=True)
node_pids = []
for index in range(2):
    os.environ |= {"WASTEBENCH_HOME": f"{directory}/node{index}", "HALT_AT": "training"}
    node_pids.append(cluster.add_node(num_cpus=1, num_gpus=1, **NODE_OPTIONS).all_processes["raylet"][0].process.pid)
print(json.dumps([cluster.address, node_pids]), flush=True)
signal.pause()
