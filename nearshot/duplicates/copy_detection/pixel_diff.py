"""Test whether a file differs from a source image by no more than its own encoding explains.

The source is taken to the file's YCbCr planes, subsampling and DCT grid. Quantization moves a
coefficient by at most half a step, so any excess over that must be as small as rounding, in every
block and in every region. An edit that is smaller than a step still shifts many coefficients in
one direction, which the gain of a frequency band shows.

The limits were tuned on `distillation`, `grocery/train` and `camera` photos, resized and encoded by
Pillow, libvips, ImageMagick and OpenCV. The benchmarks report on other photos.
"""

import math
from dataclasses import dataclass, replace
from typing import cast

import cv2
import numpy as np

from nearshot.arrays import Pixels
from nearshot.duplicates.copy_detection import encodings
from nearshot.duplicates.copy_detection.dct import BASIS, BLOCK_SIZE, FREQUENCIES, split_blocks
from nearshot.duplicates.copy_detection.encodings import Channel, Encoding, Quantizer
from nearshot.duplicates.matching.planes import BytePlane, FloatArray

STRIP_BLOCK_COUNT = 1000  # blocks per pass, which bounds memory and stays in the CPU cache
DOWNSAMPLING_ROW_COUNT = 32  # likewise
REGION_SIZE = 4  # blocks per side

# Norms of a block's excess. A norm of 8 is an RMS difference of one level of 255.
MAX_BLOCK_EXCESS = 5.0
MAX_REGION_EXCESS = 2.0
MAX_RESIZED_REGION_EXCESS = 1.4  # of luma; resizing averages out the source's own rounding
FINE_STEP, FINE_STEP_EXCESS = 4, 1.0  # rounding pushes more coefficients past a step below this
DC_ROUNDING = 4.0  # all samples of a flat block round alike, by up to half a level
DC_BIAS = 0.4  # the mean error of a DC coefficient that rounding leaves
DEAD_ZONE_BIAS = 0.1  # and the steps that an encoder's preference for zero adds to it
CHROMA_MODEL_ERROR = 0.15  # fraction of a block's detail by which chroma downsamplers differ
MAX_OFFSET = 0.6  # levels
MAX_LUMA_GAINS = np.array([0.01, 0.02, 0.02, 0.04])  # of DC, low, middle and high frequencies
MAX_CHROMA_GAINS = np.array([0.015, 0.06, 0.12, 0.15])  # each decode of subsampled chroma blurs it
GAIN_NOISE_FLOORS = np.array([16.0, 4.0, 6.0, 12.0]) ** 2  # energy per block that rounding can bias

# The error that each quantizer can leave in a coefficient, in steps.
MAX_ERRORS = {
    Quantizer.NONE: 0.0,
    Quantizer.NEAREST: 0.55,  # half a step, and a margin for inexact integer transforms
    Quantizer.TRELLIS: 1.0,
    Quantizer.PREDICTIVE: 1.1,
}
# The luma of a same-size WebP file stays closer to its source from quality 90 on.
FINE_VP8_STEP, FINE_VP8_MAX_ERROR = 10, 0.8
TRELLIS_ZEROING = 0.7  # further steps of error in a coefficient that was set to zero
MIN_MEASURABLE_STEP = 3  # below it, rounding hides how far a value is from the lattice
MIN_MEASURED_COUNT = 50
MIN_FAST_DCT_STEP = 2  # the finest step at quality 90; encoders use the exact DCT above that
PROJECTION_COUNT = 30

# In levels of 255. Conforming JPEG decoders differ by one level in each of Y, Cb and Cr, which the
# conversion to RGB can turn into three. The differences have no consistent sign.
MAX_ROUNDING = 3
MAX_MEAN_ROUNDING = 0.6
MAX_BLOCK_ROUNDING = 1.5

_BANDS = np.eye(4, dtype=np.float32)[np.digitize(FREQUENCIES, [0.5, 1.5, 3])]  # (64, 4)
_DETAIL_WEIGHTS = np.minimum(FREQUENCIES / 4, 1) ** 2
# Decoders interpolate chroma linearly. Averaging that back is the filter [1, 6, 1] / 8, and this
# is its inverse.
_INVERSE_INTERPOLATION = (2**0.5 * (8**0.5 - 3) ** abs(np.arange(-4, 5))).astype(np.float32)
_INVERSE_INTERPOLATION /= _INVERSE_INTERPOLATION.sum()
# The factors by which the fast DCT (Arai, Agui and Nakajima) scales its output.
_FAST_DCT_AXIS_SCALES = np.append(1, 2**0.5 * np.cos(np.arange(1, 8) * np.pi / 16))
_FAST_DCT_SCALES = 8 * np.outer(_FAST_DCT_AXIS_SCALES, _FAST_DCT_AXIS_SCALES).ravel()
_IDENTITY_FILTER = np.ones(1, np.float32)


@dataclass(frozen=True)
class SourceFit:
    """How well a source image accounts for a file."""

    is_explained: bool
    explained_fraction: float = 0.0
    """Of the luma blocks."""
    mean_error: float | None = None
    """Of the nonzero luma AC coefficients, in steps. Quantizing a true source leaves about 0.25."""
    mismatch: float = 0.0
    """For an explained file, the sum over its channels of the mean squared excess per block."""


@dataclass(frozen=True)
class _Residuals:
    """The statistics of one channel."""

    excess: FloatArray
    """(rows, columns) norm of each block's error beyond the quantizer's bound and the model's."""
    mismatch: float
    """The mean square of that norm, with no allowance for the model."""
    offset: float
    """The mean signed error of the samples, in levels."""
    gains: FloatArray
    """(4,) relative change in the amplitude of each frequency band."""
    mean_error: float | None


def measure_fit(source: Pixels, encoding: Encoding, model_error: float = 0.0) -> SourceFit:
    """Test whether encoding `source` could have given the channels of `encoding`.

    `source` is RGB, with the size and orientation of the channels. `model_error` is the fraction
    of a block's detail by which it may differ from what the encoder was given.
    """
    luma, *chroma = encoding.channels
    quantizer = encoding.quantizer
    residuals = _measure_channel(encodings.convert_to_luma(source), luma, quantizer, model_error)
    if residuals is None:
        return SourceFit(False)
    explained_fraction = float(np.mean(residuals.excess <= MAX_REGION_EXCESS))
    unexplained = SourceFit(False, explained_fraction, residuals.mean_error)
    region_limit = MAX_RESIZED_REGION_EXCESS if model_error else MAX_REGION_EXCESS
    if not _is_within_limits(residuals, luma, region_limit, MAX_LUMA_GAINS):
        return unexplained
    mismatch = residuals.mismatch
    for plane, channel in zip(encodings.convert_to_chroma(source), chroma, strict=True):
        residuals = _measure_channel(plane, channel, quantizer, model_error + CHROMA_MODEL_ERROR)
        if residuals is None:
            return unexplained
        if not _is_within_limits(residuals, channel, MAX_REGION_EXCESS, MAX_CHROMA_GAINS):
            return unexplained
        mismatch += residuals.mismatch
    return replace(unexplained, is_explained=True, mismatch=mismatch)


def differ_by_rounding(pixels_a: Pixels, pixels_b: Pixels) -> bool:
    """Return whether two RGB images of one size differ no more than two decoders' outputs do."""
    if cv2.norm(pixels_a, pixels_b, cv2.NORM_INF) > MAX_ROUNDING:
        return False
    if cv2.norm(pixels_a, pixels_b, cv2.NORM_L1) > MAX_MEAN_ROUNDING * pixels_a.size:
        return False
    difference = cv2.subtract(pixels_a, pixels_b, dtype=cv2.CV_16S)
    block_sums = cv2.boxFilter(difference, -1, (BLOCK_SIZE, BLOCK_SIZE), normalize=False)
    return cv2.norm(block_sums, cv2.NORM_INF) <= MAX_BLOCK_ROUNDING * BLOCK_SIZE**2


def _is_within_limits(
    residuals: _Residuals, channel: Channel, region_limit: float, gain_limits: FloatArray
) -> bool:
    region_limit += FINE_STEP_EXCESS * float(np.mean(channel.steps < FINE_STEP))
    region_energy = cv2.blur(residuals.excess**2, (REGION_SIZE, REGION_SIZE))
    return bool(
        residuals.excess.max() <= MAX_BLOCK_EXCESS
        and region_energy.max() <= region_limit**2
        and abs(residuals.offset) <= MAX_OFFSET
        and np.all(residuals.gains <= gain_limits)
    )


def _measure_channel(
    source: BytePlane, channel: Channel, quantizer: Quantizer, model_error: float
) -> _Residuals | None:
    """Return None as soon as most blocks of a strip exceed the limit."""
    expected_plane = _downsample_plane(source, channel.subsampling)
    actual_plane = _recover_plane(channel)
    steps = channel.steps
    bounds = steps * _get_max_error(quantizer, steps, model_error)
    bounds[0] += DC_ROUNDING
    divisor_errors = _compute_divisor_errors(steps, quantizer)
    is_measurable = (steps >= MIN_MEASURABLE_STEP) & (FREQUENCIES > 0)
    inverse_steps = np.where(is_measurable, 1 / np.maximum(steps, 1), 0).astype(np.float32)
    min_nonzero = np.where(is_measurable, steps / 2, np.inf).astype(np.float32)

    excess_norms = []
    mismatch_sum = offset_sum = error_sum = dc_magnitude_sum = 0.0
    error_count = 0
    correlations, energies = np.zeros(64), np.zeros(64)
    strip_height = BLOCK_SIZE * max(2, STRIP_BLOCK_COUNT * BLOCK_SIZE // actual_plane.shape[1])
    for top in range(0, len(actual_plane), strip_height):
        rows = slice(top, top + strip_height)
        expected = split_blocks(_pad_plane(expected_plane[rows])) @ BASIS
        actual = _restore_coefficients(actual_plane[rows], expected, steps, bounds, quantizer)
        errors = abs(actual - expected)
        excess = errors - bounds - abs(expected) * divisor_errors
        if quantizer is Quantizer.TRELLIS:
            excess -= (abs(actual) < steps / 2) * (TRELLIS_ZEROING * steps)
        np.maximum(excess, 0, out=excess)
        squares = expected * expected
        norms = np.sqrt(np.einsum("ij,ij->i", excess, excess))
        mismatch_sum += float(norms @ norms)
        norms = np.maximum(norms - model_error * np.sqrt(squares @ _DETAIL_WEIGHTS), 0)
        if np.count_nonzero(norms > MAX_BLOCK_EXCESS) > len(norms) / 2:
            return None
        excess_norms.append(norms)

        is_nonzero = abs(actual) > min_nonzero
        error_sum += float(np.sum((errors * is_nonzero) @ inverse_steps))
        error_count += int(np.count_nonzero(is_nonzero))

        bias = _estimate_bias(expected, actual, steps, quantizer)
        offset_sum += float(bias[:, 0].sum())
        correlations += np.einsum("ij,ij->j", bias, expected)
        energies += squares.sum(0)
        dc_magnitude_sum += float(abs(expected[:, 0]).sum())

    # In a flat area, a consistent rounding error resembles a gain.
    dc_bias = DC_BIAS if quantizer is Quantizer.NEAREST else DC_BIAS + DEAD_ZONE_BIAS * steps[0]
    band_correlations = abs(correlations @ _BANDS)
    band_correlations[0] = max(band_correlations[0] - dc_bias * dc_magnitude_sum, 0)
    row_count = math.ceil(len(actual_plane) / BLOCK_SIZE)
    block_excess = np.concatenate(excess_norms).reshape(row_count, -1)
    band_energies = energies @ _BANDS + GAIN_NOISE_FLOORS * block_excess.size
    return _Residuals(
        excess=block_excess,
        mismatch=mismatch_sum / block_excess.size,
        offset=offset_sum / block_excess.size / BLOCK_SIZE,
        gains=band_correlations / band_energies,
        mean_error=error_sum / error_count if error_count >= MIN_MEASURED_COUNT else None,
    )


def _get_max_error(quantizer: Quantizer, steps: FloatArray, model_error: float) -> float:
    """Return the error that `quantizer` can leave in a coefficient, in steps."""
    has_fine_steps = FINE_STEP <= steps.max() <= FINE_VP8_STEP  # below it, rounding dominates
    if quantizer is Quantizer.PREDICTIVE and not model_error and has_fine_steps:
        return FINE_VP8_MAX_ERROR
    return MAX_ERRORS[quantizer]


def _compute_divisor_errors(steps: FloatArray, quantizer: Quantizer) -> FloatArray:
    """Return the relative error of each coefficient under libjpeg's fast DCT.

    ImageMagick uses it up to quality 90. It rounds each scaled step to an integer divisor.
    """
    if quantizer is not Quantizer.NEAREST or steps.min() < MIN_FAST_DCT_STEP:
        return np.zeros_like(steps)
    divisors = steps * _FAST_DCT_SCALES
    return np.asarray(abs(divisors / np.rint(divisors) - 1), np.float32)


def _estimate_bias(
    expected: FloatArray, actual: FloatArray, steps: FloatArray, quantizer: Quantizer
) -> FloatArray:
    """Return errors whose mean is zero for a copy, although quantization zeroes small values."""
    if quantizer is Quantizer.NONE or not steps.all():
        return actual - expected
    if quantizer is Quantizer.NEAREST:
        bias = actual - _quantize_coefficients(expected, steps)
        # A value halfway between two multiples of the step may round to either.
        bias *= abs(actual - expected) > steps / 2 + 0.25
        return bias
    bias = actual - expected
    bias[:, 1:] *= abs(expected[:, 1:]) > 3 * steps[1:]
    return bias


def _quantize_coefficients(coefficients: FloatArray, steps: FloatArray) -> FloatArray:
    return np.asarray(np.rint(coefficients / steps) * steps, np.float32)


def _restore_coefficients(
    strip: FloatArray | BytePlane,
    expected: FloatArray,
    steps: FloatArray,
    bounds: FloatArray,
    quantizer: Quantizer,
) -> FloatArray:
    """Return the coefficients of a decoded `strip`, with its unknown samples filled in.

    The decoder clips samples to 0..255 and drops those beyond the image. They get the values that
    come closest to `expected`, by alternating projections onto the two sets of constraints.
    """
    height, width = strip.shape
    padded = _pad_plane(strip)
    blocks = split_blocks(padded)
    actual: FloatArray = blocks @ BASIS
    if quantizer is Quantizer.NONE or not steps.all():
        return actual
    excess = np.maximum(abs(actual - expected) - bounds, 0)
    indices = np.flatnonzero(np.einsum("ij,ij->i", excess, excess) > 1)
    grid = blocks.reshape(-1, padded.shape[1] // BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE)
    grid[-1, :, (height - 1) % BLOCK_SIZE + 1 :] = np.nan
    grid[:, -1, :, (width - 1) % BLOCK_SIZE + 1 :] = np.nan
    # Centered samples of -128 and 127 may be clipped, and NaN marks those beyond the image.
    has_unknown = ~(abs(blocks[indices] + 0.5) < 127.25).all(1)
    indices = indices[has_unknown]
    if not len(indices):
        return actual

    samples = blocks[indices]
    lower = np.where(samples > -127.75, samples, -np.inf)
    upper = np.where(samples < 126.75, samples, np.inf)
    targets = expected[indices]
    minimum, maximum = targets - bounds, targets + bounds
    estimate = _quantize_coefficients(targets, steps)
    previous_distance = np.inf
    for _ in range(PROJECTION_COUNT):
        restored = np.minimum(np.maximum(estimate @ BASIS.T, lower), upper) @ BASIS
        correction = np.minimum(np.maximum(restored, minimum), maximum) - restored
        distance = float(np.vdot(correction, correction))
        if distance < 1 or distance > 0.97 * previous_distance:
            break
        previous_distance = distance
        estimate = restored + 1.9 * correction  # over-relaxation converges sooner
    actual[indices] = restored
    return actual


def _pad_plane(plane: FloatArray | BytePlane) -> FloatArray | BytePlane:
    """Extend `plane` to whole blocks as libjpeg does."""
    bottom, right = -plane.shape[0] % BLOCK_SIZE, -plane.shape[1] % BLOCK_SIZE
    padded = cv2.copyMakeBorder(plane, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    return cast("FloatArray | BytePlane", padded)  # OpenCV keeps the dtype.


def _downsample_plane(plane: BytePlane, subsampling: tuple[int, int]) -> FloatArray | BytePlane:
    if subsampling == (1, 1):
        return plane
    x_factor, y_factor = subsampling
    height, width = plane.shape
    padded = cv2.copyMakeBorder(
        plane, 0, -height % y_factor, 0, -width % x_factor, cv2.BORDER_REPLICATE
    )
    means = np.empty((len(padded) // y_factor, padded.shape[1] // x_factor), np.float32)
    for top in range(0, len(means), DOWNSAMPLING_ROW_COUNT):
        output = means[top : top + DOWNSAMPLING_ROW_COUNT]
        strip = padded[top * y_factor : (top + len(output)) * y_factor].astype(np.float32)
        cv2.resize(strip, output.shape[::-1], output, interpolation=cv2.INTER_AREA)
    return means


def _recover_plane(channel: Channel) -> FloatArray | BytePlane:
    """Undo the decoder's chroma upsampling, which interpolates only factors of 2."""
    means = _downsample_plane(channel.samples, channel.subsampling)
    if max(channel.subsampling) != 2:
        return means
    x_filter, y_filter = (
        _INVERSE_INTERPOLATION if factor == 2 else _IDENTITY_FILTER
        for factor in channel.subsampling
    )
    recovered = cv2.sepFilter2D(means, -1, x_filter, y_filter, borderType=cv2.BORDER_REFLECT)
    return np.asarray(recovered, np.float32)
