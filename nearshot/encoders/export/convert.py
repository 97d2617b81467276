"""Converts a checkpoint to OpenVINO. `openvino_backend.cache` runs this module as a subprocess.

Each tower is saved in the fastest precision whose embeddings agree with torch's on this CPU. The
check is necessary: OpenVINO has different int8 kernels for each instruction set, and some of them
can overflow. On x86, the order of the precisions' speeds is known. On ARM it is measured.
"""

import json
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import torch
from torch import Tensor, nn

from nearshot.arrays import l2_normalize
from nearshot.concurrency import exit_with_parent
from nearshot.encoders.base import Tower
from nearshot.encoders.checkpoints import DEFAULT_CHECKPOINT, MERGING_VARIANT
from nearshot.encoders.export.quantization import (
    Calibration,
    load_default_calibration,
    quantize_tower,
)
from nearshot.encoders.openvino_backend.cache import get_blob_path, write_spec
from nearshot.encoders.openvino_backend.compiled import (
    CompiledTower,
    CompileProperties,
    has_bf16,
    has_fp16,
)
from nearshot.encoders.synthetic_images import generate_images
from nearshot.encoders.torch_backend.fused_siglip import (
    MERGE_SCHEDULE,
    FusedSiglipText,
    FusedSiglipVision,
    build_photo_tower,
)
from nearshot.encoders.torch_backend.model import EncoderModel, copy_tokenizer_files
from nearshot.encoders.torch_backend.student import ADAPTER_FILENAME, StudentAdapter, apply_adapter
from nearshot.errors import NearshotError

MIN_COSINE = 0.99
"""The minimum mean cosine similarity between the embeddings from OpenVINO and from torch."""

MIN_COSINE_WITH_MERGING = 0.85
"""Token merging makes discrete choices, and any rounding flips some of them.

That would mask a faulty kernel, so the precision is selected without merging, and this threshold
only detects a broken graph.
"""

_VALIDATION_IMAGE_COUNT = 8
_VALIDATION_TEXTS = (
    "a dog",
    "two children build a sandcastle near the water",
    "receipt",
    "雪の中の神社",
)
_PERFORMANCE_HINTS: dict[Tower, str] = {"photo": "THROUGHPUT", "text": "LATENCY"}
_MAX_STUDENT_TOKEN_COUNT = 64
_TIMING_RUN_COUNT = 3
_DYNAMIC_DIMENSION = -1  # OpenVINO's notation


class PrecisionVariant(NamedTuple):
    """A tower's `ov.Model` in one precision, with the extra properties to compile it with."""

    name: str
    graph: Any
    properties: CompileProperties


class ValidatedTower(NamedTuple):
    """A compiled tower, and its mean cosine similarity with torch on the validation inputs."""

    compiled_tower: CompiledTower
    precision_name: str
    mean_cosine: float


def convert_checkpoint(
    checkpoint_directory: Path,
    output_directory: Path,
    revision: str,
    variant: str,
    adapter_path: Path | None = None,
) -> None:
    """Write the files of a cache entry, except for its manifest, to `output_directory`.

    `revision`, `variant` and `adapter_path` are those of the `Checkpoint`.

    Raises:
        NearshotError: The checkpoint is unusable, or no precision of a tower agrees with torch.
    """
    model = EncoderModel.load(checkpoint_directory)
    if adapter_path is not None:
        model = apply_adapter(model, StudentAdapter.load(adapter_path))
    calibrations = _load_calibrations(checkpoint_directory, revision, adapter_path)
    spec = model.compute_spec()
    checks = {}

    def save_tower(tower: Tower, validated: ValidatedTower) -> None:
        validated.compiled_tower.save(get_blob_path(output_directory, tower))
        checks[tower] = {"form": validated.precision_name, "cosine": validated.mean_cosine}

    save_tower("photo", _convert_photo_tower(model, variant, calibrations.get("photo")))
    if spec.has_text_tower and not variant:
        save_tower("text", convert_text_tower(model, calibrations.get("text")))
        copy_tokenizer_files(checkpoint_directory, output_directory)
    write_spec(output_directory, spec)
    (output_directory / "checks.json").write_text(json.dumps(checks))


def get_compile_properties(tower: Tower) -> CompileProperties:
    """Return the OpenVINO properties that all precisions of `tower` start from."""
    return {
        "PERFORMANCE_HINT": _PERFORMANCE_HINTS[tower],
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16() else "f32",
        "ENABLE_CPU_PINNING": False,  # The decoder processes share these cores.
    }


def _load_calibrations(
    checkpoint_directory: Path, revision: str, adapter_path: Path | None
) -> dict[Tower, Calibration]:
    """Return the calibration of each tower that has one: the default model's, and a student's."""
    calibrations: dict[Tower, Calibration] = {}
    if revision == DEFAULT_CHECKPOINT.revision:
        calibrations["photo"] = load_default_calibration("photo")
        calibrations["text"] = load_default_calibration("text")
    adapter_path = adapter_path or checkpoint_directory / ADAPTER_FILENAME
    if adapter_path.is_file():
        calibrations["photo"] = Calibration(StudentAdapter.load(adapter_path).activation_ranges)
    return calibrations


def _convert_photo_tower(
    model: EncoderModel, variant: str, calibration: Calibration | None
) -> ValidatedTower:
    images = generate_images(_VALIDATION_IMAGE_COUNT, model.transform.height, model.transform.width)
    pixels = torch.from_numpy(images)
    precisions = _iter_photo_precisions(model, "", calibration, pixels)
    validated = _select_precision("photo", precisions, model, pixels, MIN_COSINE)
    if variant != MERGING_VARIANT:
        return validated

    precision_name = validated.precision_name
    del validated, precisions  # Free both graphs before the next ones are built.
    merging_precisions = (
        precision
        for precision in _iter_photo_precisions(model, variant, calibration, pixels)
        if precision.name == precision_name
    )
    merging_tower = build_photo_tower(model, variant)
    return _select_precision(
        "photo", merging_precisions, merging_tower, pixels, MIN_COSINE_WITH_MERGING
    )


def convert_text_tower(model: EncoderModel, calibration: Calibration | None) -> ValidatedTower:
    """Compile the text tower. Without a `calibration`, static int8 is not a candidate."""
    token_ids = torch.from_numpy(model.create_tokenizer()(_VALIDATION_TEXTS))
    precisions = _iter_text_precisions(model, calibration, token_ids)
    return _select_precision("text", precisions, model, token_ids, MIN_COSINE)


def _iter_text_precisions(
    model: EncoderModel, calibration: Calibration | None, token_ids: Tensor
) -> Iterator[PrecisionVariant]:
    """Yield the text tower in each precision, fastest first. Graphs are built on demand."""
    if calibration is not None and not _is_arm():
        tower = quantize_tower(FusedSiglipText(model.model.text_model), calibration)
        # With a dynamic batch dimension, OpenVINO keeps the layout changes around each convolution,
        # which take a fifth of the time. The encoder runs a batch as concurrent inferences instead.
        yield PrecisionVariant("static int8", _export_graph(tower, token_ids[:1]), {})
    graph = _export_graph(model, token_ids, has_dynamic_batch=True)
    yield from _iter_uncalibrated_precisions(graph)


def _iter_photo_precisions(
    model: EncoderModel, variant: str, calibration: Calibration | None, pixels: Tensor
) -> Iterator[PrecisionVariant]:
    """Yield the photo tower in each precision, fastest first. Graphs are built on demand."""
    # With fewer tokens, the kernels need more images to saturate.
    is_merging = variant == MERGING_VARIANT
    example_batch = pixels[: 4 if is_merging else 2]
    if calibration is not None and not _is_arm():
        tower = FusedSiglipVision(model.model.vision_model, MERGE_SCHEDULE if is_merging else ())
        if len(tower.position_embeddings) <= _MAX_STUDENT_TOKEN_COUNT:
            example_batch = pixels[:4]
        graph = _export_graph(quantize_tower(tower, calibration), example_batch)
        yield PrecisionVariant("static int8", graph, {})
    graph = _export_graph(build_photo_tower(model, variant), example_batch)
    yield from _iter_uncalibrated_precisions(graph)


def _iter_uncalibrated_precisions(fp32_graph: Any) -> Iterator[PrecisionVariant]:
    """Yield the precisions that need no calibrated activation ranges, fastest first on x86."""
    import nncf  # Its import takes seconds, and static int8 does not need it.

    # OpenVINO 2026.5 gives a ResNet with int8 convolution weights wrong outputs on some loads and
    # correct ones on others, so no single check would catch it. They run in floating point anyway.
    convolutions = nncf.Scope(types=["Convolution", "GroupConvolution"], validate=False)
    int8_graph = nncf.compress_weights(
        fp32_graph.clone(), mode=nncf.CompressWeightsMode.INT8_SYM, ignored_scope=convolutions
    )
    fp32_properties: CompileProperties = {"INFERENCE_PRECISION_HINT": "f32"}
    group_size = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
    if not _is_arm():  # Without bf16, the next precision is nearly the same.
        yield PrecisionVariant("dynamic int8", int8_graph, {group_size: 128})
    yield PrecisionVariant("dynamic int8 in fp32", int8_graph, fp32_properties | {group_size: 32})
    if _is_arm() and has_fp16():
        yield PrecisionVariant("fp16", fp32_graph, {"INFERENCE_PRECISION_HINT": "f16"})
    yield PrecisionVariant("fp32", fp32_graph, fp32_properties)


@torch.no_grad()
def _export_graph(
    module: nn.Module, example_batch: Tensor, *, has_dynamic_batch: bool = False
) -> Any:
    """Trace `module` on `example_batch` with `torch.export`, and return an `ov.Model`."""
    input_shape = list(example_batch.shape)
    dynamic_shapes = None
    if has_dynamic_batch:
        input_shape[0] = _DYNAMIC_DIMENSION
        dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (example_batch,), dynamic_shapes=dynamic_shapes)
    # Functionalization removes a reshape that OpenVINO misreads when two dimensions are both 64.
    return ov.convert_model(program.run_decompositions({}), input=[input_shape])


def _select_precision(
    tower: Tower,
    precisions: Iterable[PrecisionVariant],
    reference_module: nn.Module,
    inputs: Tensor,
    min_cosine: float,
) -> ValidatedTower:
    """Compile the fastest of `precisions` that agrees with `reference_module` on `inputs`."""
    candidates = _iter_validated_towers(tower, precisions, reference_module, inputs, min_cosine)
    if _is_arm():
        selected = min(
            candidates,
            key=lambda candidate: _measure_inference_seconds(candidate, inputs),
            default=None,
        )
    else:
        selected = next(candidates, None)
    if selected is None:
        raise NearshotError(
            f"The {tower} tower's embeddings on OpenVINO differ from those on torch: no precision "
            f"reaches a mean cosine similarity of {min_cosine}."
        )
    return selected


@torch.no_grad()
def _iter_validated_towers(
    tower: Tower,
    precisions: Iterable[PrecisionVariant],
    reference_module: nn.Module,
    inputs: Tensor,
    min_cosine: float,
) -> Iterator[ValidatedTower]:
    expected_embeddings = l2_normalize(reference_module(inputs).numpy())
    for precision in precisions:
        properties = get_compile_properties(tower) | precision.properties
        try:
            compiled_tower = CompiledTower.from_graph(precision.graph, properties)
            embeddings = compiled_tower(inputs.numpy())
        except RuntimeError:  # OpenVINO has no kernel for this precision on this CPU.
            continue
        mean_cosine = float(np.mean((embeddings * expected_embeddings).sum(axis=1)))
        if mean_cosine >= min_cosine:  # An overflow gives NaN, which fails this test too.
            yield ValidatedTower(compiled_tower, precision.name, mean_cosine)


def _measure_inference_seconds(candidate: ValidatedTower, inputs: Tensor) -> float:
    """Return the minimum of several wall-clock times, which other processes affect least."""
    durations = []
    for _ in range(_TIMING_RUN_COUNT):
        start_time = time.perf_counter()
        candidate.compiled_tower(inputs[:2].numpy())
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _is_arm() -> bool:
    """On ARM, OpenVINO simulates static int8 in floating point: it adds error, but no speed."""
    return platform.machine().lower() in ("arm64", "aarch64")


def _run_from_command_line() -> None:
    checkpoint_directory, output_directory, revision, variant, adapter, parent_pid = sys.argv[1:]
    exit_with_parent(int(parent_pid))
    adapter_path = Path(adapter) if adapter else None
    try:
        convert_checkpoint(
            Path(checkpoint_directory), Path(output_directory), revision, variant, adapter_path
        )
    except (NearshotError, OSError) as error:
        sys.exit(str(error))  # The parent reports the last line of stderr.


if __name__ == "__main__":
    _run_from_command_line()
