"""Resize a source image in the way that best reproduces a file of another size.

The kernel that made the file is unknown. It is fitted as a convex combination of the kernels that
resizers use, so the fit can neither sharpen nor blur more than one of them does.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from nearshot.arrays import Ids, Pixels
from nearshot.duplicates.copy_detection.dct import BASIS, BLOCK_SIZE, split_blocks
from nearshot.duplicates.copy_detection.encodings import Encoding
from nearshot.duplicates.copy_detection.pixel_diff import DC_ROUNDING, MAX_ERRORS
from nearshot.duplicates.matching.planes import BytePlane, FloatArray

Kernel = Callable[[FloatArray, float], FloatArray]
"""Takes distances in input pixels and the input pixels per output pixel, and gives weights."""

BAND_COUNT = 3  # the fit uses the intersections of this many bands of rows and of columns
BAND_SIZE = 3 * BLOCK_SIZE
CHUNK_SIZE = 64  # output rows per matrix product

# Resizers that round the output size but not the scale shift an edge by up to half a pixel.
MAX_SHIFT = 0.6  # output pixels
MIN_SCALE_FOR_SHIFT = 1.05  # nearer to 1, a shift could hide a crop

# Tuned on the data that `pixel_diff` names.
EXACT_LOSS = 0.03  # mean squared excess that rounding alone leaves
EXACT_MODEL_ERROR = 0.02  # fraction of a block's detail
FITTED_MODEL_ERROR = 0.08


def _evaluate_cubic(distances: FloatArray, b: float, c: float) -> FloatArray:
    """The cubic family of Mitchell and Netravali (1988)."""
    x = np.minimum(abs(distances), 2)
    inner = ((12 - 9 * b - 6 * c) * x + (12 * b + 6 * c - 18)) * x * x + 6 - 2 * b
    outer = (2 - x) ** 2 * (b * (2 - x) + 6 * c * (1 - x))
    return np.where(x < 1, inner, outer)


def _evaluate_lanczos(distances: FloatArray) -> FloatArray:
    x = np.float32(np.pi) * np.clip(abs(distances), 1e-4, 3)
    return np.asarray(np.sin(x) * np.sin(x / 3) / (x * x), np.float32)


KERNELS: tuple[Kernel, ...] = (
    lambda x, scale: _evaluate_lanczos(x / scale),
    lambda x, scale: _evaluate_cubic(x / scale, 0, 0.5),  # Catmull-Rom
    lambda x, scale: _evaluate_cubic(x / scale, 1 / 3, 1 / 3),  # Mitchell
    lambda x, scale: np.maximum(1 - abs(x) / scale, 0),  # bilinear
    lambda x, scale: (abs(x - 1e-5) <= scale / 2).astype(np.float32),  # box
    lambda x, scale: np.clip((scale + 1) / 2 - abs(x), 0, 1),  # area
    lambda x, scale: np.maximum(1 - abs(x), 0),  # bilinear without antialiasing
    lambda x, scale: _evaluate_cubic(x, 0, 0.75),  # bicubic without antialiasing
)


@dataclass(frozen=True)
class _AxisMapping:
    """The mapping of output pixels to input positions along one axis."""

    input_size: int
    output_size: int
    start_shift: float = 0.0
    end_shift: float = 0.0
    """In output pixels, at the two edges of the image."""

    @property
    def scale(self) -> float:
        return self.input_size / self.output_size

    def find_inputs(self, outputs: Ids) -> Ids:
        """Return the input pixels that any kernel can read for `outputs`, at any shift."""
        radius = int((3 + MAX_SHIFT) * max(self.scale, 1)) + 2
        centers = ((outputs + 0.5) * self.scale).astype(np.intp)
        inputs = centers[:, None] + np.arange(-radius, radius + 1)
        return np.unique(inputs.clip(0, self.input_size - 1))

    def build_matrices(self, outputs: Ids, inputs: Ids, kernels: Ids) -> FloatArray:
        """Return the (kernels, outputs, inputs) weights, with rows that sum to 1."""
        positions = outputs + 0.5
        shifts = np.interp(positions, (0, self.output_size), (self.start_shift, self.end_shift))
        centers = np.clip((positions + shifts) * self.scale, 0.01, self.input_size - 0.01)
        distances = (inputs + 0.5 - centers[:, None]).astype(np.float32)
        matrices = np.stack([KERNELS[index](distances, max(self.scale, 1)) for index in kernels])
        return np.asarray(matrices / matrices.sum(2, keepdims=True), np.float32)

    def build_mixture(self, outputs: Ids, inputs: Ids, weights: FloatArray) -> FloatArray:
        """Return the (outputs, inputs) matrix of the kernels combined by `weights`."""
        kernels = np.flatnonzero(weights)
        return np.tensordot(weights[kernels], self.build_matrices(outputs, inputs, kernels), 1)


class _BlockSample:
    """Detailed blocks of the file's luma, and the source pixels that they depend on."""

    def __init__(self, source: Pixels, encoding: Encoding, axes: list[_AxisMapping]) -> None:
        luma = encoding.channels[0]
        smooth = cv2.blur(luma.samples, (3, 3))
        activity: BytePlane = np.asarray(cv2.absdiff(luma.samples, smooth), np.uint8)
        self.outputs = [_choose_bands(activity.sum(axis, dtype=np.uint64)) for axis in (1, 0)]
        self.inputs = [axis.find_inputs(self.outputs[index]) for index, axis in enumerate(axes)]
        pixels = source[self.inputs[0]].take(self.inputs[1], axis=1)
        self.source = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
        blocks = split_blocks(luma.samples[np.ix_(*self.outputs)])
        # The coefficients of a clipped block are not those that the encoder wrote.
        self.is_usable = (blocks.min(1) > -128) & (blocks.max(1) < 127)
        self.actual = (blocks[self.is_usable] @ BASIS).ravel()
        bounds = luma.steps * MAX_ERRORS[encoding.quantizer]
        bounds[0] += DC_ROUNDING
        self.bounds = np.tile(bounds, np.count_nonzero(self.is_usable))

    def predict_kernels(self, axes: list[_AxisMapping]) -> FloatArray:
        """Return the (kernels, coefficients) that each kernel alone gives."""
        kernels = np.arange(len(KERNELS))
        row_matrices = axes[0].build_matrices(self.outputs[0], self.inputs[0], kernels)
        column_matrices = axes[1].build_matrices(self.outputs[1], self.inputs[1], kernels)
        return self._transform_planes(row_matrices @ self.source @ column_matrices.swapaxes(1, 2))

    def predict_shifts(self, axes: list[_AxisMapping], weights: FloatArray) -> FloatArray:
        """Return the (4, coefficients) derivatives by each axis's start and end shift."""
        matrices, derivatives = [], []
        for axis, outputs, inputs in zip(axes, self.outputs, self.inputs, strict=True):
            shifted = []
            for delta in -0.1, 0.1:
                start, end = axis.start_shift + delta, axis.end_shift + delta
                shifted_axis = replace(axis, start_shift=start, end_shift=end)
                shifted.append(shifted_axis.build_mixture(outputs, inputs, weights))
            matrices.append((shifted[0] + shifted[1]) / 2)
            slope = (shifted[1] - shifted[0]) / 0.2
            end_fraction = ((outputs[:, None] + 0.5) / axis.output_size).astype(np.float32)
            derivatives.append(np.stack([slope * (1 - end_fraction), slope * end_fraction]))
        vertical = derivatives[0] @ (self.source @ matrices[1].T)
        horizontal = (matrices[0] @ self.source) @ derivatives[1].swapaxes(1, 2)
        return self._transform_planes(np.concatenate([vertical, horizontal]) + 128)

    def compute_losses(self, predictions: FloatArray) -> FloatArray:
        """Return the mean squared excess over the quantizer's bounds for each prediction."""
        excess = np.maximum(abs(predictions - self.actual) - self.bounds, 0)
        return np.asarray(np.mean(excess * excess, axis=-1), np.float32)

    def _transform_planes(self, planes: FloatArray) -> FloatArray:
        blocks = split_blocks(planes.reshape(-1, planes.shape[-1])).reshape(len(planes), -1, 64)
        return np.asarray(blocks[:, self.is_usable] @ BASIS).reshape(len(planes), -1)


def resize_to_match(source: Pixels, encoding: Encoding) -> tuple[Pixels, float]:
    """Resize RGB `source` to the size of `encoding`, with the kernel that fits its luma best.

    Also return the `model_error` to give to `pixel_diff.measure_fit`.
    """
    width, height = encoding.size
    axes = [_AxisMapping(source.shape[0], height), _AxisMapping(source.shape[1], width)]
    weights = np.eye(len(KERNELS), dtype=np.float32)[0]
    model_error = FITTED_MODEL_ERROR
    sample = _BlockSample(source, encoding, axes) if min(width, height) >= BLOCK_SIZE else None
    if sample and len(sample.actual):
        predictions = sample.predict_kernels(axes)
        losses = sample.compute_losses(predictions)
        weights = np.roll(weights, losses.argmin())
        if losses.min() <= EXACT_LOSS:
            model_error = EXACT_MODEL_ERROR
        else:
            axes, weights = _fit_mixture(sample, axes, weights, predictions)
    # Resizers round and clip between the horizontal and the vertical pass.
    columns = _resize_rows(np.asarray(cv2.transpose(source)), axes[1], weights)
    return _resize_rows(np.asarray(cv2.transpose(columns)), axes[0], weights), model_error


def _fit_mixture(
    sample: _BlockSample, axes: list[_AxisMapping], weights: FloatArray, predictions: FloatArray
) -> tuple[list[_AxisMapping], FloatArray]:
    """Refine `weights` and the shifts of `axes` by Gauss-Newton steps."""
    scale = axes[0].scale
    max_shift = MAX_SHIFT if max(scale, 1 / scale) >= MIN_SCALE_FOR_SHIFT else 0
    for iteration in range(3):
        if iteration:
            predictions = sample.predict_kernels(axes)
        weights, deltas = _solve_step(
            sample, predictions, sample.predict_shifts(axes, weights), weights
        )
        shifts = np.array([(axis.start_shift, axis.end_shift) for axis in axes])
        new_shifts = np.clip(shifts + deltas.reshape(2, 2), -max_shift, max_shift)
        axes = [
            replace(axis, start_shift=start, end_shift=end)
            for axis, (start, end) in zip(axes, new_shifts.tolist(), strict=True)
        ]
        if abs(new_shifts - shifts).max() < 0.05:
            break
    return axes, weights


def _solve_step(
    sample: _BlockSample, predictions: FloatArray, derivatives: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the kernel weights and shift changes that minimize the linearized excess."""
    from scipy.optimize import nnls

    kernel_count = len(KERNELS)
    # The weights sum to 1, so subtracting `actual` from each prediction gives the residual.
    design = np.concatenate([predictions - sample.actual, derivatives, -derivatives]).T
    solution = np.concatenate([weights, np.zeros(2 * len(derivatives))])
    margins = np.maximum(sample.bounds - 1, 0)
    sum_row = 1e4 * (np.arange(len(solution)) < kernel_count)
    damping = 3 * np.eye(len(solution))
    for _ in range(4):
        residuals = design @ solution
        is_active = abs(residuals) > margins
        targets = np.copysign(margins, residuals)[is_active]
        matrix = np.vstack([design[is_active], sum_row, damping])
        solution = nnls(matrix, np.concatenate([targets, [1e4], damping @ solution]))[0]
    positive, negative = solution[kernel_count:].reshape(2, -1)
    new_weights = solution[:kernel_count] / solution[:kernel_count].sum()
    return new_weights.astype(np.float32), (positive - negative).astype(np.float32)


def _choose_bands(activity: NDArray[np.uint64]) -> Ids:
    """Return the indices of the most active block-aligned band in each part of an axis."""
    block_count = len(activity) // BLOCK_SIZE
    band_blocks = BAND_SIZE // BLOCK_SIZE
    if block_count <= BAND_COUNT * band_blocks:
        return np.arange(block_count * BLOCK_SIZE)
    block_activity = activity[: block_count * BLOCK_SIZE].reshape(-1, BLOCK_SIZE).sum(1)
    bands = []
    for part in np.array_split(np.arange(block_count), BAND_COUNT):
        totals = np.convolve(block_activity[part], np.ones(band_blocks), "valid")
        bands.append(part[totals.argmax()] * BLOCK_SIZE + np.arange(BAND_SIZE))
    return np.concatenate(bands)


def _resize_rows(pixels: Pixels, axis: _AxisMapping, weights: FloatArray) -> Pixels:
    rows = pixels.reshape(len(pixels), -1)
    resized = np.empty((axis.output_size, rows.shape[1]), np.uint8)
    chunk_size = max(4, int(CHUNK_SIZE / max(axis.scale, 1)))
    for start in range(0, axis.output_size, chunk_size):
        outputs = np.arange(start, min(start + chunk_size, axis.output_size))
        inputs = axis.find_inputs(outputs)
        values = axis.build_mixture(outputs, inputs, weights) @ rows[inputs].astype(np.float32)
        values += 0.5
        resized[outputs] = values.clip(0, 255, out=values)
    return resized.reshape(axis.output_size, *pixels.shape[1:])
