"""`pipeline.embed_files` on a Ray cluster. Only the driver accesses the library."""

import logging
import math
import os
import pickle
import socket
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple

from nearshot.encoders.base import Encoder
from nearshot.encoders.checkpoints import Checkpoint
from nearshot.encoders.factory import create_encoder
from nearshot.errors import NearshotError, UsageError
from nearshot.indexer.pipeline import EmbeddingRequest, EmbeddingResult, EmbedFunction, embed_files
from nearshot.media.decode_pool import ReadFailure

# A task takes a few seconds: long enough to amortize starting its decoders, and cheap to retry.
TASK_SIZE_PER_CPU = 64
TASK_SIZE_PER_GPU = 2048
# Ray Data needs a dataset's items in advance, so requests run in rounds. Each round is hashed while
# the previous one runs, and rounds grow until restarting the actors is a negligible cost.
_FIRST_ROUND_TASKS_PER_WORKER = 16
_ROUND_GROWTH_FACTOR = 4
_MAX_REQUESTS_PER_ROUND = 500_000
_MAX_TASK_RETRIES = 3  # After the task's worker died.


class WorkerResources(NamedTuple):
    """The size of the actor pool, and the resources that each actor reserves."""

    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: int

    @property
    def requests_per_task(self) -> int:
        """The number of files that one Ray task processes."""
        if self.gpus_per_worker:
            return TASK_SIZE_PER_GPU
        return TASK_SIZE_PER_CPU * self.cpus_per_worker


def create_embed_function(
    address: str, checkpoints: Mapping[int, Checkpoint], device: str
) -> EmbedFunction:
    """Return a replacement for `embed_files` that connects to Ray once it has a request.

    Args:
        address: The head's HOST:PORT, "auto", or "local" for a temporary cluster on this machine.
        checkpoints: By encoder id, the checkpoints that each worker loads.
        device: "auto", "cpu" or "cuda".

    Raises:
        UsageError: If `address` is a Ray Client address, or Ray is not installed.
    """
    if address.startswith("ray://"):
        raise UsageError(
            f"Ray Data does not support Ray Client ({address}). "
            "Run this on a cluster node, with `--ray auto`."
        )
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray. Install nearshot with its `ray` extra.")

    def embed_on_cluster(
        requests: Iterable[EmbeddingRequest], _local_encoders: Mapping[int, Encoder]
    ) -> Generator[EmbeddingResult, None, None]:
        requests = iter(requests)
        first_request = next(requests, None)
        if first_request is None:
            return
        with _connect_to_cluster(address):
            yield from _embed_in_rounds(first_request, requests, checkpoints, device)

    return embed_on_cluster


def plan_workers(node_resources: list[dict[str, float]], device: str) -> WorkerResources:
    """Plan one worker per GPU. Without GPUs, each worker gets the CPUs of the smallest node.

    A single worker saturates a node's CPUs, so more workers per node would only cost memory.

    Args:
        node_resources: The "CPU" and "GPU" counts of each live node.
        device: "auto", "cpu" or "cuda".

    Raises:
        UsageError: If `device` is "cuda" and no node has a GPU.
        NearshotError: If no node has a CPU.
    """
    nodes = [node for node in node_resources if node.get("CPU", 0) >= 1]
    gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1]
    if device != "cpu" and gpu_nodes:
        cpus_per_worker = min(int(node["CPU"] // node["GPU"]) for node in gpu_nodes)
        worker_count = sum(int(node["GPU"]) for node in gpu_nodes)
        return WorkerResources(worker_count, cpus_per_worker, gpus_per_worker=1)
    if device == "cuda":
        raise UsageError("The Ray cluster has no GPU for --device cuda. Pass --device cpu or auto.")
    if not nodes:
        raise NearshotError("No node of the Ray cluster has a CPU. Start a worker node first.")
    cpus_per_worker = min(int(node["CPU"]) for node in nodes)
    worker_count = sum(int(node["CPU"] // cpus_per_worker) for node in nodes)
    return WorkerResources(worker_count, cpus_per_worker, gpus_per_worker=0)


def _embed_in_rounds(
    first_request: EmbeddingRequest,
    requests: Iterator[EmbeddingRequest],
    checkpoints: Mapping[int, Checkpoint],
    device: str,
) -> Iterator[EmbeddingResult]:
    import ray

    resources = plan_workers([node["Resources"] for node in ray.nodes() if node["Alive"]], device)
    task_count = _FIRST_ROUND_TASKS_PER_WORKER * resources.worker_count
    current_round = [first_request, *islice(requests, task_count * resources.requests_per_task)]
    while current_round:
        next_round: list[EmbeddingRequest] = []
        for task_results in _run_round(current_round, resources, checkpoints):
            yield from task_results
            capacity = _MAX_REQUESTS_PER_ROUND - len(next_round)
            next_round += islice(requests, min(_ROUND_GROWTH_FACTOR * len(task_results), capacity))
        current_round = next_round


def _run_round(
    requests: list[EmbeddingRequest],
    resources: WorkerResources,
    checkpoints: Mapping[int, Checkpoint],
) -> Iterator[list[EmbeddingResult]]:
    """Run `requests` as one Ray dataset, and yield each task's results, in any order."""
    import ray

    task_size = min(resources.requests_per_task, math.ceil(len(requests) / resources.worker_count))
    # Pickled, because Arrow cannot store a path that is not valid Unicode.
    tasks = [
        {"requests": pickle.dumps(requests[start : start + task_size])}
        for start in range(0, len(requests), task_size)
    ]
    actor_count = min(resources.worker_count, len(tasks))
    dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks))
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    dataset = dataset.map_batches(
        _EmbeddingActor,
        fn_constructor_args=(checkpoints, "cuda" if resources.gpus_per_worker else "cpu"),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=actor_count, max_size=actor_count
        ),
        num_cpus=resources.cpus_per_worker,
        num_gpus=resources.gpus_per_worker,
        # Ray 2.64 drops this option, hence the upper bound in pyproject.toml.
        max_task_retries=_MAX_TASK_RETRIES,
    )
    try:
        for batch in dataset.iter_batches(batch_size=1, prefetch_batches=0):
            results_or_error = pickle.loads(batch["results"][0])
            if isinstance(results_or_error, NearshotError):
                raise results_or_error
            yield results_or_error
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise NearshotError(
            f"Ray failed: {cause}\nEvery node needs this version of nearshot and enough memory. "
            "Completed embeddings are saved, so run this again."
        ) from error


class _EmbeddingActor:
    """A Ray Data callable that loads its encoders once, and runs `embed_files` on each task."""

    def __init__(self, checkpoints: Mapping[int, Checkpoint], device: str) -> None:
        self._checkpoints = checkpoints
        self._device = device
        self._encoders: dict[int, Encoder] = {}

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[bytes]]:
        """Map one row of pickled requests to one row of pickled results, or a pickled error."""
        results_or_error: list[EmbeddingResult] | NearshotError
        try:
            results_or_error = self._embed_requests(pickle.loads(batch["requests"][0]))
        except NearshotError as error:
            results_or_error = NearshotError(f"On Ray node {socket.gethostname()}: {error}")
        return {"results": [pickle.dumps(results_or_error)]}

    def _embed_requests(self, requests: list[EmbeddingRequest]) -> list[EmbeddingResult]:
        if not self._encoders:  # Not in `__init__`, so that `__call__` can report an error.
            self._encoders = {
                encoder_id: create_encoder(checkpoint, self._device)
                for encoder_id, checkpoint in self._checkpoints.items()
            }
        missing_reason = f"not found at this path on Ray's node {socket.gethostname()}"
        results: list[EmbeddingResult] = []
        for request, result in embed_files(requests, self._encoders):
            if isinstance(result, ReadFailure) and not os.path.exists(request.path):
                result = ReadFailure(missing_reason, is_retryable=True)
            results.append((request, result))
        return results


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    # Ray reads this on import. Under `uv run`, it would otherwise upload the working directory.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray
    import ray.data

    if ray.is_initialized():  # The calling program owns this connection, and shuts it down.
        yield
        return
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        init_options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        if address == "local":
            stack.enter_context(restrict_ray_to_loopback())
            init_options["include_dashboard"] = False
        stack.callback(ray.shutdown)
        try:
            ray.init(address, **init_options)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            cause = str(error).strip().splitlines()[0]
            raise NearshotError(
                f"Cannot use Ray at {address}: {cause}\n"
                "Pass the head's HOST:PORT, `auto` on one of its nodes, or `local`."
            ) from error
        yield


@contextmanager
def restrict_ray_to_loopback() -> Iterator[None]:
    """Make a cluster that starts in this block listen only on loopback, and contact no other host.

    Ray has no public option for either. Even with the dashboard and usage reports disabled, it
    starts the dashboard process, which queries the metadata endpoints of three cloud providers.

    Raises:
        AttributeError: If Ray no longer has the overridden names, so that no cluster is started.
    """
    from ray._private import ray_constants
    from ray._private.node import Node

    original_environment = os.environ.copy()
    try:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # For Ray's child processes.
        with (
            _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False),
            _override_attribute(Node, "start_api_server", lambda *args, **kwargs: None),
        ):
            yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


@contextmanager
def _override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)
