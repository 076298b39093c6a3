"""Submits jobs to Ray, and retries them when a node or its worker process dies."""

import logging
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from urllib.parse import urlsplit

import cloudpickle
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...utils import hardware, process_setup
from ...utils.console import print_notice
from ...utils.errors import WastebenchError, format_error
from ...utils.paths import get_data_directory, get_state_directory
from ..job import Job
from ..run_job import Runner, Steps
from ..worker import get_process_config
from .node import run_on_node
from .remote_storage import FileServer

MAX_ATTEMPTS = 3
CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def open_cluster_runner(address: str, runs_per_node: int | None, gpus: float) -> Iterator[Runner]:
    # Ray prints its own warnings to stdout, where they would corrupt `--json`.
    with (get_state_directory() / "cluster.log").open("w") as log, redirect_stdout(log), _connect_ray(address):
        cores, concurrency = allocate_resources(
            [node["Resources"] for node in ray.nodes() if node["Alive"]], runs_per_node, gpus
        )
        print_notice(
            f"Running up to {concurrency} at a time on the cluster, on {cores} core{'s' if cores > 1 else ''} each"
        )
        driver_affinity = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        file_server = ray.remote(FileServer).options(num_cpus=0, scheduling_strategy=driver_affinity).remote()
        # A framework never releases GPU memory, and Ray would reuse the process.
        task = ray.remote(max_calls=1)(run_on_node) if gpus else ray.remote(run_on_node)
        variables = (
            process_setup.TELEMETRY_OPT_OUT
            | hardware.build_cpu_quota_environment(cores)
            | ({} if gpus else {"CUDA_VISIBLE_DEVICES": ""})
        )

        def run_job(job: Job, run_directory: Path) -> Steps:
            plugin_variables, sources = get_process_config(job.entry)
            environment = {"env_vars": variables | plugin_variables}
            configured_task = task.options(num_cpus=cores, num_gpus=gpus, max_retries=0, runtime_env=environment)
            for retries_left in reversed(range(MAX_ATTEMPTS)):
                task_id = uuid.uuid4().hex
                reference = configured_task.remote(
                    cloudpickle.dumps(job), sources, run_directory, file_server, get_data_directory(), task_id
                )
                try:
                    yield (future := reference.future())
                    failure = future.result()
                except RayError as error:
                    failure = WastebenchError(f"it was lost {MAX_ATTEMPTS} times on the cluster: {format_error(error)}")
                    if retries_left:
                        print_notice(f"{job}: lost its worker ({type(error).__name__}); trying again")
                        continue
                except GeneratorExit:
                    ray.cancel(reference, force=True)
                    raise
                finally:
                    file_server.release.remote(task_id)
                if failure:
                    raise failure
                return

        yield Runner(concurrency, run_job)


def allocate_resources(nodes: list[dict[str, float]], runs_per_node: int | None, gpus: float) -> tuple[int, int]:
    """Returns the cores per run and the concurrency. By default a node gets one run, or one per `gpus` GPUs."""
    usable_nodes = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]
    if not usable_nodes:
        required = f"1 CPU and {gpus:g} GPUs" if gpus else "1 CPU"
        raise WastebenchError(f"No node of the cluster has {required}. Add a node that does, or lower --gpus.")

    def count_gpu_slots(node: dict[str, float]) -> int:
        return int(node["GPU"] * int(1 / gpus) if gpus < 1 else node["GPU"] // gpus)

    cores = max(
        1, min(int(node["CPU"]) // (runs_per_node or (count_gpu_slots(node) if gpus else 1)) for node in usable_nodes)
    )
    return cores, sum(
        min(int(node["CPU"]) // cores, count_gpu_slots(node) if gpus else int(node["CPU"])) for node in usable_nodes
    )


@contextmanager
def _connect_ray(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller owns the connection
        yield
        return
    try:
        if address != "auto":
            _check_reachable(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise WastebenchError(
            f"Can't join a Ray cluster at {address} ({format_error(error)}). Pass its head node's HOST:PORT or auto, "
            "and run the command on one of its nodes."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails quickly on an unreachable `address`, which Ray would retry for minutes."""
    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError("the address is not HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
