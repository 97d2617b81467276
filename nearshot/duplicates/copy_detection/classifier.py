"""Classify two files of one exposure as a copy or an edit, and identify the source.

A file is a copy only if the other one explains it: it differs from that source by no more than its
own size and encoding account for. The test is directional, and the result prefers the source.
"""

from pathlib import Path

import numpy as np

from nearshot.arrays import Pixels
from nearshot.duplicates.copy_detection import detail
from nearshot.duplicates.copy_detection.decoded_file import DecodedFile, decode_pair
from nearshot.duplicates.copy_detection.encodings import Quantizer
from nearshot.duplicates.copy_detection.pixel_diff import SourceFit, differ_by_rounding, measure_fit
from nearshot.duplicates.copy_detection.resampling import resize_to_match
from nearshot.duplicates.pair_result import PairResult, Reason, get_preference
from nearshot.duplicates.protection.edit_markers import is_editor_software
from nearshot.duplicates.types import Kind
from nearshot.media.full_depth import have_equal_samples
from nearshot.store.photos import PhotoRecord

# Tuned on the data that `pixel_diff` names. Quantizing a true source leaves more error than this,
# in steps. An image that is closer to a file's values was made from that file.
MIN_SOURCE_ERRORS = {Quantizer.NEAREST: 0.22, Quantizer.TRELLIS: 0.16, Quantizer.PREDICTIVE: 0.1}
TYPICAL_SOURCE_ERROR = 0.24
MIN_STEP_RATIO = 1.25  # JPEGs with closer quantization tables do not show which came first.
MIN_MISMATCH_RATIO = 1.3
MIN_EXPLAINED_FRACTION = 0.6  # Of the luma blocks, for an edit to count as made from a file.
MIN_CHANGED_FRACTION = 0.005  # Of the samples. Re-encoding a color JPEG changes more.
MAX_TEXT_DIFFERENCE = 10  # Levels after a slight blur. A changed digit exceeds it.

_QUANTIZERS_BY_STRICTNESS = [
    Quantizer.NEAREST,
    Quantizer.TRELLIS,
    Quantizer.PREDICTIVE,
    Quantizer.NONE,
]


def could_be_copies(photo_a: PhotoRecord, photo_b: PhotoRecord) -> bool:
    """Return whether their formats and aspect ratios allow one photo to be a copy of the other."""
    # A RAW file holds more than any image made from it, and only first frames are compared.
    if "RAW" in (photo_a.format, photo_b.format):
        return False
    if max(photo_a.frame_count, photo_b.frame_count) > 1:
        return False
    # Each side of the smaller photo may have been rounded by a pixel.
    tolerance = max(photo_a.width + photo_a.height, photo_b.width + photo_b.height)
    return abs(photo_a.width * photo_b.height - photo_a.height * photo_b.width) <= tolerance


def compare_files(
    photo_a: PhotoRecord, path_a: Path, photo_b: PhotoRecord, path_b: Path
) -> PairResult:
    """Return COPY or EDIT for two photos of one exposure.

    For a COPY, the preferred file explains the other. With no preference, each explains the other.

    Raises:
        UnreadableImageError: A file cannot be decoded at the required size.
        OSError: A file cannot be read.
    """
    if not could_be_copies(photo_a, photo_b):
        return PairResult(Kind.EDIT)
    if photo_a.width * photo_a.height < photo_b.width * photo_b.height:
        return compare_files(photo_b, path_b, photo_a, path_a).swap_order()
    # Reduced-size decoding shifts and softens the image slightly, hence the factor of 4.
    min_short_side = 4 * min(photo_b.width, photo_b.height)
    file_a, file_b = decode_pair(path_a, path_b, min_short_side)
    if (photo_a.width, photo_a.height) != (photo_b.width, photo_b.height):
        result = _compare_resized(file_a, file_b)
    elif np.array_equal(file_a.pixels, file_b.pixels):
        result = _compare_equal_pixels(file_a, file_b)
    else:
        result = _compare_same_size(file_a, file_b)
        has_editor = is_editor_software(photo_a.software) or is_editor_software(photo_b.software)
        if has_editor or (result.kind is Kind.COPY and _may_differ_by_corruption(file_a, file_b)):
            result = result.with_kind(Kind.EDIT)

    result = _prefer_extra_content(result, file_a, file_b)
    preference = get_preference(file_b.loaded.metadata.damaged, file_a.loaded.metadata.damaged)
    return _override_preference(result, preference, Reason.NOT_DAMAGED) if preference else result


def _prefer_extra_content(
    result: PairResult, file_a: DecodedFile, file_b: DecodedFile
) -> PairResult:
    """Prefer the file with content that the other lacks. If both have some, they are an EDIT."""
    content_a, content_b = file_a.read_extra_content(), file_b.read_extra_content()
    if content_a == content_b:
        return result
    if content_a > content_b:
        return _override_preference(result, 1, Reason.MORE_CONTENT)
    if content_a < content_b:
        return _override_preference(result, -1, Reason.MORE_CONTENT)
    return PairResult(Kind.EDIT, 1, Reason.MORE_CONTENT)


def _override_preference(result: PairResult, preference: int, reason: str) -> PairResult:
    """Set the preference. The pair stays a COPY only if the preferred file explains the other."""
    is_explained = result.preference != -preference or result.reason == Reason.NOT_A_CONVERSION
    return PairResult(result.kind if is_explained else Kind.EDIT, preference, reason)


def _compare_equal_pixels(file_a: DecodedFile, file_b: DecodedFile) -> PairResult:
    """Compare two files whose 8-bit opaque pixels are equal."""
    have_hidden_samples = file_a.has_hidden_samples and file_b.has_hidden_samples
    if have_hidden_samples and not have_equal_samples(file_a.path, file_b.path):
        return PairResult(Kind.EDIT)
    # No lossy encoder reproduces its input, so the lossless file was decoded from the lossy one.
    preference = get_preference(file_b.is_lossless, file_a.is_lossless)
    reason = Reason.NOT_A_CONVERSION if preference else Reason.EQUAL_PIXELS
    return PairResult(Kind.COPY, preference, reason)


def _compare_same_size(file_a: DecodedFile, file_b: DecodedFile) -> PairResult:
    """Compare two files of one size with different pixels, by testing each as the source."""
    if file_a.jpeg_steps.sum() > file_b.jpeg_steps.sum():
        return _compare_same_size(file_b, file_a).swap_order()
    forward_fit = _fit_same_size(file_a, file_b)
    # A coarsely quantized file cannot explain a more finely quantized one.
    is_a_clear_source = (
        forward_fit.is_explained
        and (forward_fit.mean_error or 0) >= TYPICAL_SOURCE_ERROR
        and file_b.encoding.quantizer is not Quantizer.PREDICTIVE
    )
    backward_fit = SourceFit(False) if is_a_clear_source else _fit_same_size(file_b, file_a)
    is_a_derived = _is_source_derived(file_a, file_b, forward_fit)
    is_b_derived = _is_source_derived(file_b, file_a, backward_fit)
    source_preference = get_preference(is_b_derived, is_a_derived)
    reason = Reason.SOURCE if source_preference else Reason.MORE_DETAIL

    if forward_fit.is_explained and backward_fit.is_explained:
        preference = (
            source_preference
            or _rank_encodings(file_a, file_b)
            or _rank_fits(forward_fit, backward_fit)
        )
        result = PairResult(Kind.COPY, preference, Reason.SOURCE)
    elif forward_fit.is_explained and source_preference >= 0:
        result = PairResult(Kind.COPY, 1, reason)
    elif backward_fit.is_explained and source_preference <= 0:
        result = PairResult(Kind.COPY, -1, reason)
    else:
        return PairResult(Kind.EDIT, source_preference or _rank_conversion(file_a, file_b), reason)

    # At a low quality, a changed digit can be smaller than a quantization step.
    if detail.contains_text(file_a.image):
        peak_difference = detail.measure_peak_difference(file_a.image, file_b.image)
        if peak_difference > MAX_TEXT_DIFFERENCE:
            return result.with_kind(Kind.EDIT)
    return result


def _may_differ_by_corruption(file_a: DecodedFile, file_b: DecodedFile) -> bool:
    """Return whether two JPEGs with different pixels look like one encoding with flipped bits.

    A flipped bit can leave a valid scan, and then nothing shows which file is intact.
    """
    if not file_a.jpeg_steps.any() or not np.array_equal(file_a.jpeg_steps, file_b.jpeg_steps):
        return False
    if file_a.path.stat().st_size == file_b.path.stat().st_size:
        return True
    return bool(np.mean(file_a.pixels != file_b.pixels) < MIN_CHANGED_FRACTION)


def _fit_same_size(source: DecodedFile, file: DecodedFile) -> SourceFit:
    if file.has_hidden_samples:
        return SourceFit(False)
    if file.encoding.quantizer is not Quantizer.NONE:
        return measure_fit(_orient_pixels(source, file), file.encoding)
    # Decoders, color transforms and reductions to 8 bits round in different ways.
    is_rounded = (
        source.encoding.quantizer is not Quantizer.NONE
        or source.format in ("HEIC", "AVIF")
        or source.loaded.has_high_bit_depth
        or source.is_color_converted
    )
    return SourceFit(is_rounded and differ_by_rounding(source.pixels, file.pixels))


def _compare_resized(large: DecodedFile, small: DecodedFile) -> PairResult:
    """Test `small` as a downscaled copy of `large`, and `large` as an enlargement of `small`."""
    fit = _fit_resized(large, small)
    is_downscaled = fit.is_explained and not _is_source_derived(large, small, fit)
    result = PairResult(Kind.COPY, 1, Reason.MORE_DETAIL)
    # An enlargement of a high-quality JPEG can explain that JPEG, but leaves less error.
    if not is_downscaled or fit.mean_error is None or fit.mean_error < TYPICAL_SOURCE_ERROR:
        preference, reason = detail.rank_resolutions(large.loaded, small.loaded)
        may_be_enlarged = preference <= 0 or (not is_downscaled and fit.explained_fraction > 0.8)
        is_full_size = large.image.width == large.loaded.metadata.width
        if may_be_enlarged and is_full_size and _fit_resized(small, large).is_explained:
            result = PairResult(Kind.COPY, -1, Reason.NOT_AN_ENLARGEMENT)
        elif not is_downscaled:
            result = PairResult(Kind.EDIT, preference, reason)
    # Downscaling can reduce a changed digit to less than the noise, so no threshold is safe.
    if result.kind is Kind.COPY and detail.contains_text(large.image):
        return result.with_kind(Kind.EDIT)
    return result


def _fit_resized(source: DecodedFile, file: DecodedFile) -> SourceFit:
    if file.has_hidden_samples:
        return SourceFit(False)
    resized, model_error = resize_to_match(_orient_pixels(source, file), file.encoding)
    return measure_fit(resized, file.encoding, model_error)


def _orient_pixels(source: DecodedFile, file: DecodedFile) -> Pixels:
    """Return the pixels of `source` in the orientation in which `file` is stored."""
    if file.encoding.orientation == 1:
        return source.pixels
    return np.asarray(file.encoding.orient_image(source.image))


def _is_source_derived(source: DecodedFile, file: DecodedFile, fit: SourceFit) -> bool:
    """Return whether `fit` shows that the supposed `source` was itself made from `file`."""
    if fit.mean_error is None or fit.explained_fraction < MIN_EXPLAINED_FRACTION:
        return False
    if fit.mean_error >= MIN_SOURCE_ERRORS[file.encoding.quantizer]:
        return False
    if source.format == file.format == "JPEG" and source.image.size == file.image.size:
        # The multiples of a coarser step can coincide with those of a finer one.
        step_ratios = file.jpeg_steps / source.jpeg_steps.clip(1)
        return bool(np.median(step_ratios) >= MIN_STEP_RATIO)
    return True


def _rank_encodings(file_a: DecodedFile, file_b: DecodedFile) -> int:
    """Return the preference between two files that explain each other.

    The file with the stricter quantizer is the better proven copy. A lossless one may be a master.
    """
    rank_a = _QUANTIZERS_BY_STRICTNESS.index(file_a.encoding.quantizer)
    rank_b = _QUANTIZERS_BY_STRICTNESS.index(file_b.encoding.quantizer)
    return get_preference(rank_a > rank_b, rank_b > rank_a)


def _rank_fits(forward_fit: SourceFit, backward_fit: SourceFit) -> int:
    """Return the preference between JPEGs of similar quality: the source reproduces the other."""
    return get_preference(
        forward_fit.mismatch * MIN_MISMATCH_RATIO < backward_fit.mismatch,
        backward_fit.mismatch * MIN_MISMATCH_RATIO < forward_fit.mismatch,
    )


def _rank_conversion(file_a: DecodedFile, file_b: DecodedFile) -> int:
    """Return the preference for a JPEG over a lossless file decoded from a worse copy of it."""
    for preference, jpeg, other in (1, file_a, file_b), (-1, file_b, file_a):
        is_conversion = jpeg.format == "JPEG" and other.is_lossless
        if is_conversion and detail.has_surplus_detail(jpeg.image, other.image):
            return preference
    return 0
