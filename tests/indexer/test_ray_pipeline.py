"""Indexing on a real local Ray cluster, and the planning of its workers."""

import os
import socket
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

from nearshot import Library, UsageError
from nearshot.indexer import ray_pipeline
from nearshot.indexer.ray_pipeline import WorkerResources, plan_workers, restrict_ray_to_loopback
from tests.support.images import save_image


def export_arrays(library, output_path):
    library.export(output_path)
    with np.load(output_path) as arrays:
        return arrays["paths"].tolist(), arrays["vectors"]


def test_loopback_restriction_is_applied_and_reverted(monkeypatch):
    # Ray reads this once, on import, and this test may import it before the pipeline does.
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    from ray._private import ray_constants
    from ray._private.node import Node

    def get_ray_state():
        return ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server, dict(os.environ)

    original_state = get_ray_state()
    original_start_api_server = Node.start_api_server
    with suppress(KeyboardInterrupt), restrict_ray_to_loopback():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert Node.start_api_server is not original_start_api_server
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        raise KeyboardInterrupt
    assert get_ray_state() == original_state


def test_ray_result_equals_local_result_despite_killed_worker(
    create_library, tmp_path, monkeypatch
):
    root = tmp_path / "photos"
    for seed in range(200):
        save_image(root / f"{seed}.jpg", seed)
    (root / "text.jpg").write_text("not an image")
    monkeypatch.setattr(ray_pipeline, "TASK_SIZE_PER_CPU", 4)
    killed_processes, listening_addresses = [], set()

    def kill_actors_once(item_count):
        """Kill the embedding actors, and record where Ray's other processes listen."""
        if killed_processes:
            return
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "_EmbeddingActor" in " ".join(child.cmdline()):
                    child.kill()
                    killed_processes.append(child)
                    continue
                for connection in child.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        listening_addresses.add(connection.laddr.ip)

    @contextmanager
    def open_progress_stage(title, total, unit):
        yield kill_actors_once if title == "Indexing" else lambda item_count: None

    with create_library(tmp_path / "local") as local_library:
        expected_report = local_library.index(root)
        expected_paths, expected_vectors = export_arrays(local_library, tmp_path / "local.npz")
    create_library(tmp_path / "ray").close()
    with Library(tmp_path / "ray", device="cpu", progress=open_progress_stage) as ray_library:
        assert ray_library.index(root, ray="local") == expected_report
        paths, vectors = export_arrays(ray_library, tmp_path / "ray.npz")

    assert killed_processes
    assert listening_addresses
    assert all("127.0.0.1" in address for address in listening_addresses), listening_addresses
    assert paths == expected_paths
    assert (vectors * expected_vectors).sum(axis=1).min() > 0.9999
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


def test_ray_client_address_is_rejected_without_connecting(library, tmp_path):
    save_image(tmp_path / "photos/a.jpg", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, port = server.getsockname()
        with pytest.raises(UsageError, match="--ray auto"):
            library.index(tmp_path / "photos", ray=f"ray://127.0.0.1:{port}")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_workers_are_planned_per_gpu_or_by_the_smallest_node():
    nodes = [{"CPU": 16, "GPU": 2}, {"CPU": 8}, {"CPU": 0}]
    assert plan_workers(nodes, "auto") == WorkerResources(2, cpus_per_worker=8, gpus_per_worker=1)
    assert plan_workers(nodes, "cpu") == WorkerResources(3, cpus_per_worker=8, gpus_per_worker=0)
    with pytest.raises(UsageError, match="no GPU"):
        plan_workers(nodes[1:], "cuda")
