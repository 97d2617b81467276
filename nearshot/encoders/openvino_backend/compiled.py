"""A tower that OpenVINO has compiled for this CPU: inference, saving and memory-mapped loading."""

import json
import os
import threading
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import openvino as ov

from nearshot.arrays import Ids, Pixels, Vectors, l2_normalize

CompileProperties = dict[str, str | int | bool]
"""Properties of OpenVINO's CPU plugin, by name."""

PerformanceHint = Literal["LATENCY", "THROUGHPUT"]
"""Whether all cores share one inference, or run concurrent ones."""

_DYNAMIC_BATCH_SIZE = 8  # Inputs per inference, for a graph with a dynamic batch dimension.


@cache
def describe_platform() -> str:
    """Describe the OpenVINO version and the CPU that a compiled tower is specific to.

    The CPU name alone is not enough: hypervisors report one name, such as "AMD EPYC", for CPUs
    with and without VNNI.
    """
    cpu_name = _get_core().get_property("CPU", "FULL_DEVICE_NAME")
    precisions = _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    isa_limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "")
    return " ".join([ov.get_version(), cpu_name, *precisions, *_list_cpu_features(), isa_limit])


def has_bf16() -> bool:
    """Return whether OpenVINO has bfloat16 kernels for this CPU."""
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def has_fp16() -> bool:
    """Return whether OpenVINO has float16 kernels for this CPU."""
    return "FP16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class CompiledTower:
    """A thread-safe wrapper of an `ov.CompiledModel`. Create it with `from_graph` or `load`."""

    def __init__(
        self, compiled_model: Any, properties: CompileProperties, mapped_blob: object = None
    ) -> None:
        self._compiled_model = compiled_model
        self._properties = properties
        self._thread_state = threading.local()
        self._mapped_blob = mapped_blob  # It holds the weights, so it must outlive the model.

    @classmethod
    def from_graph(cls, graph: Any, properties: CompileProperties) -> Self:
        """Compile an `ov.Model`. Raises RuntimeError if this CPU has no kernel for it."""
        return cls(_get_core().compile_model(graph, "CPU", properties), properties)

    @classmethod
    def load(cls, blob_path: Path, performance_hint: PerformanceHint) -> Self:
        """Memory-map a tower that `save` wrote."""
        properties = json.loads(blob_path.with_suffix(".json").read_bytes())
        properties["PERFORMANCE_HINT"] = performance_hint
        mapped_blob = ov.Tensor(np.memmap(blob_path, np.uint8, mode="c"), shared_memory=True)
        compiled_model = _get_core().import_model(mapped_blob, "CPU", properties)
        return cls(compiled_model, properties, mapped_blob)

    def save(self, blob_path: Path) -> None:
        """Write the compiled model to `blob_path`, and its properties to a JSON file beside it."""
        blob_path.write_bytes(self._compiled_model.export_model().getbuffer())
        blob_path.with_suffix(".json").write_text(json.dumps(self._properties))

    @property
    def stream_count(self) -> int:
        """The number of concurrent calls that saturate the CPU."""
        return int(self._compiled_model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))

    @property
    def has_dynamic_batch(self) -> bool:
        """Whether one inference accepts any number of inputs."""
        return bool(self._compiled_model.input().partial_shape[0].is_dynamic)

    def __call__(self, inputs: Pixels | Ids) -> Vectors:
        """Return `(n, dimension)` L2-normalized embeddings of `n >= 1` images or token rows."""
        batch_dimension = self._compiled_model.input().partial_shape[0]
        is_static = batch_dimension.is_static
        batch_size = batch_dimension.get_length() if is_static else _DYNAMIC_BATCH_SIZE

        request = self._get_or_create_request()
        outputs = []
        for start in range(0, len(inputs), batch_size):
            batch: Any = inputs[start : start + batch_size]
            if is_static and start + batch_size >= len(inputs):  # Pad the last batch by repetition.
                batch = np.resize(batch, (batch_size, *inputs.shape[1:]))
            outputs.append(request.infer(batch)[0])
        return l2_normalize(np.concatenate(outputs)[: len(inputs)])

    def _get_or_create_request(self) -> Any:
        """Return this thread's `ov.InferRequest`. Creating one can wait for a running inference."""
        if not hasattr(self._thread_state, "request"):
            self._thread_state.request = self._compiled_model.create_infer_request()
        return self._thread_state.request


def _list_cpu_features() -> list[str]:
    """Return the instruction sets that NumPy detected. Its public API gives only coarse levels."""
    features: dict[str, bool] = import_module("numpy._core._multiarray_umath").__cpu_features__
    return sorted(name for name, is_supported in features.items() if is_supported)


@cache
def _get_core() -> Any:
    return ov.Core()
