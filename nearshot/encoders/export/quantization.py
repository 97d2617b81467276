"""Static int8 quantization of `FusedBlock`s, with calibrated per-channel activation ranges.

Plain int8 ruins SigLIP's embeddings, because a few MLP channels have activations a hundred times
larger than the rest. Here such an outlier channel is duplicated, and each copy covers one interval
of its range: `x = Σ clamp(x − i·R, 0, R)` for i = 0, 1, 2 and so on. Every matrix product stays in
int8, at the cost of a few percent more channels. The method is similar to Zhao et al. 2019,
"Outlier Channel Splitting".
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nearshot.encoders.base import Tower
from nearshot.encoders.torch_backend.fused_siglip import FusedBlock, FusedSiglipText

RANGES_PATHS: dict[Tower, Path] = {
    "photo": Path(__file__).with_name("photo_ranges.npz"),
    "text": Path(__file__).with_name("text_ranges.npz"),
}
"""Input statistics of the default model's linear layers, from `python -m benchmarks ranges`.

The keys are "{block index}.{layer name}". Each array has the rows minimum, maximum and mean, and
one column per input channel.
"""

LINEAR_LAYER_NAMES = ("qkv", "out", "up", "down")
"""The attributes of `FusedBlock` that are quantized."""


class GridSettings(NamedTuple):
    """How calibrated ranges become quantization grids."""

    margins: dict[str, float]  # By layer name, the factor that widens a calibrated range.
    step_uniformity: float  # 1 gives all MLP channels the same step, and 0 gives each its own.


# Set by the cosine similarity with fp32, on `REGRESSION_QUERIES` and on COCO photos at 112 px.
_GRID_SETTINGS = GridSettings({"qkv": 1.15, "out": 1.6, "up": 1.15, "down": 1.3}, 0.8)
# Set by `python -m benchmarks encoders`, on other photos than those that calibrated the ranges.
_DEFAULT_PHOTO_SETTINGS = GridSettings({"qkv": 1.05, "out": 1.3, "up": 1.05, "down": 1.1}, 0.3)
_OUTLIER_FRACTION = 0.01  # The fraction of MLP channels whose range exceeds one interval.

_MAX_UINT8 = 255
_MAX_INT8 = 127
_GELU_NEGATIVE_RANGE = 0.16  # approximately the magnitude of GELU's minimum
_CHANNEL_ALIGNMENT = 64  # The int8 kernels process this many channels at a time.


class Calibration(NamedTuple):
    """A tower's `ranges`, from `measure_activation_ranges`, and the settings to apply to them."""

    ranges: Mapping[str, Tensor]
    settings: GridSettings = _GRID_SETTINGS


class _ChannelRanges(NamedTuple):
    """Calibrated statistics of a layer's input, each shaped `(channel_count,)`."""

    minimum: Tensor
    maximum: Tensor
    mean: Tensor


class _ActivationGrid(NamedTuple):
    """Input channel `c` is rounded to `lower_bound[c] + step[c] * level`, for a uint8 level."""

    lower_bound: Tensor
    step: Tensor
    mean: Tensor  # of the calibration inputs, for bias correction


class _ChannelSplit(NamedTuple):
    """The MLP's hidden channels after splitting. Each tensor is `(split_channel_count,)`."""

    source_channels: Tensor  # The original channel that each one is a copy of.
    grid: _ActivationGrid
    idle_values: Tensor  # What clamping adds to the sum for each copy after the first, else 0.


class _LinearParameters(NamedTuple):
    weight: Tensor  # (out_features, in_features)
    bias: Tensor  # (out_features,)


class _QuantizedLinears(nn.Module):
    """Linear layers that share one fake-quantized input, which OpenVINO compiles to int8 kernels.

    `forward` returns a tensor for one layer, and a list of tensors for several.
    """

    def __init__(self, grid: _ActivationGrid, layers: Sequence[_LinearParameters]) -> None:
        super().__init__()
        self.input_scale = 1 / grid.step
        self.input_offset = -grid.lower_bound / grid.step
        self.apply_linear = _apply_linear_as_convolution if _is_x86_without_vnni() else F.linear

        mean_input_levels = grid.mean * self.input_scale + self.input_offset
        self.quantized_layers = []
        for weight, bias in layers:
            folded_weight = weight * grid.step  # The input's per-channel steps move to the weight.
            weight_step = _compute_weight_step(folded_weight)
            weight_levels = (folded_weight / weight_step).round()
            # Bias correction: the output is exact at the mean input, despite the rounded weights.
            quantized_mean_output = (weight_levels * weight_step) @ mean_input_levels
            corrected_bias = bias + weight @ grid.mean - quantized_mean_output
            self.quantized_layers.append(
                (weight_levels.to(torch.int8), weight_step, corrected_bias)
            )

    def forward(self, inputs: Tensor) -> Tensor | list[Tensor]:
        input_levels = torch.fake_quantize_per_tensor_affine(
            inputs * self.input_scale + self.input_offset, 1.0, 0, 0, _MAX_UINT8
        )
        outputs = []
        for weight_levels, weight_step, bias in self.quantized_layers:
            weight = weight_levels.float() * weight_step
            outputs.append(self.apply_linear(input_levels, weight, bias))
        return outputs if len(outputs) > 1 else outputs[0]


class _QuantizedEmbedding(nn.Module):
    """A token embedding table in int8, with one step per token."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        minimum, maximum = weight.aminmax(dim=1, keepdim=True)
        self.step = torch.maximum(-minimum, maximum).clamp(min=1e-20) / _MAX_INT8
        self.levels = (weight / self.step).round_().to(torch.int8)

    def forward(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self.levels).float() * F.embedding(token_ids, self.step)


def load_default_calibration(tower: Tower) -> Calibration:
    """Read the packaged calibration of one of the default model's towers."""
    with np.load(RANGES_PATHS[tower]) as arrays:
        ranges = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return Calibration(ranges, _DEFAULT_PHOTO_SETTINGS if tower == "photo" else _GRID_SETTINGS)


def quantize_tower(tower: nn.Module, calibration: Calibration) -> nn.Module:
    """Quantize the `blocks` and any token embedding of `tower` in place, and return the tower."""
    if isinstance(tower, FusedSiglipText):
        tower.token_embedding = _QuantizedEmbedding(tower.get_parameter("token_embedding.weight"))
    for block_index, block in enumerate(tower.get_submodule("blocks").children()):
        assert isinstance(block, FusedBlock)
        ranges_by_layer = {}
        for name in LINEAR_LAYER_NAMES:
            minimum, maximum, mean = calibration.ranges[f"{block_index}.{name}"].float()
            ranges_by_layer[name] = _ChannelRanges(minimum, maximum, mean)
        _quantize_block(block, ranges_by_layer, calibration.settings)
    return tower


def _quantize_block(
    block: FusedBlock, ranges_by_layer: dict[str, _ChannelRanges], settings: GridSettings
) -> None:
    def build_grid(name: str) -> _ActivationGrid:
        return _build_activation_grid(ranges_by_layer[name], settings.margins[name])

    block.qkv = _QuantizedLinears(build_grid("qkv"), _get_linear_parameters(block.qkv))
    block.out = _QuantizedLinears(build_grid("out"), _get_linear_parameters(block.out))

    split = _split_outlier_channels(ranges_by_layer["down"], settings)
    [up] = _get_linear_parameters(block.up)
    [down] = _get_linear_parameters(block.down)
    split_up = _LinearParameters(up.weight[split.source_channels], up.bias[split.source_channels])
    split_down_weight = down.weight[:, split.source_channels]
    split_down_bias = down.bias - split_down_weight @ split.idle_values
    split_down = _LinearParameters(split_down_weight, split_down_bias)

    block.up = _QuantizedLinears(build_grid("up"), [split_up])
    # Exact GELU is faster than the tanh approximation, and differs by far less than one step.
    block.gelu = nn.GELU()
    block.down = _QuantizedLinears(split.grid, [split_down])


def _build_activation_grid(ranges: _ChannelRanges, margin: float) -> _ActivationGrid:
    """Center a grid on each channel's calibrated range, widened by the factor `margin`.

    A narrow channel may just have been inactive on the calibration photos, so a width below the
    median is first raised to its geometric mean with the median.
    """
    width = ranges.maximum - ranges.minimum
    smoothed_width = torch.maximum(width, (width * width.median()).sqrt())
    grid_width = margin * smoothed_width.clamp(min=1e-6)
    lower_bound = (ranges.minimum + ranges.maximum - grid_width) / 2
    return _ActivationGrid(lower_bound, grid_width / _MAX_UINT8, ranges.mean)


def _split_outlier_channels(ranges: _ChannelRanges, settings: GridSettings) -> _ChannelSplit:
    """Give each GELU output channel as many copies as it needs to cover its range in uint8."""
    margin = settings.margins["down"]
    outlier_threshold = ranges.maximum.quantile(1 - _OUTLIER_FRACTION)
    clamped_maximum = ranges.maximum.clamp(ranges.maximum.median(), outlier_threshold)
    shared_factor = outlier_threshold**settings.step_uniformity
    channel_factor = clamped_maximum ** (1 - settings.step_uniformity)
    step = margin * shared_factor * channel_factor / _MAX_UINT8
    # Most activations are zero, so zero must lie exactly on the grid.
    lower_bound = -(_GELU_NEGATIVE_RANGE / step).ceil() * step

    required_width = margin * ranges.maximum - lower_bound
    copy_counts = (required_width / (_MAX_UINT8 * step)).ceil().clamp(min=1).long()
    # Alignment padding goes to the channels that are closest to saturating.
    while copy_counts.sum() % _CHANNEL_ALIGNMENT:
        levels_per_copy = (ranges.maximum - lower_bound) / (copy_counts * step)
        copy_counts[levels_per_copy.argmax()] += 1

    source_channels = torch.repeat_interleave(copy_counts)
    first_copy_indices = copy_counts.cumsum(0) - copy_counts
    interval_indices = torch.arange(len(source_channels)) - first_copy_indices[source_channels]
    copy_step = step[source_channels]
    copy_lower_bound = lower_bound[source_channels] + interval_indices * _MAX_UINT8 * copy_step

    # A copy after the first is usually clamped at its lower bound.
    is_extra_copy = interval_indices > 0
    copy_mean = torch.where(is_extra_copy, copy_lower_bound, ranges.mean[source_channels])
    idle_values = torch.where(is_extra_copy, copy_lower_bound, 0.0)
    grid = _ActivationGrid(copy_lower_bound, copy_step, copy_mean)
    return _ChannelSplit(source_channels, grid, idle_values)


def _compute_weight_step(weight: Tensor) -> Tensor:
    """Return `(out_features, 1)` steps at which each weight, and each adjacent pair, fits in int8.

    Without VNNI, adjacent products are summed in 16 bits, which a larger pair would overflow.
    """
    pair_sums = weight.unflatten(1, (-1, 2)).sum(dim=2)
    max_magnitude = torch.hstack([weight, pair_sums]).abs().amax(dim=1, keepdim=True)
    return max_magnitude.clamp(min=1e-20) / _MAX_INT8


def _is_x86_without_vnni() -> bool:
    """On such a CPU, OpenVINO's int8 convolution is twice as fast as its int8 matrix product."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    return bool(capabilities.get("avx2")) and not has_vnni


def _apply_linear_as_convolution(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` as a 1×1 convolution. The layout stays channels-last, so nothing is copied."""
    feature_map = inputs.view(*inputs.shape[:2], 1, -1).permute(0, 3, 1, 2)
    outputs = F.conv2d(feature_map, weight[..., None, None], bias)
    return outputs.permute(0, 2, 3, 1).flatten(1, 2)


def _get_linear_parameters(module: nn.Module) -> list[_LinearParameters]:
    linears = [child for child in module.modules() if isinstance(child, nn.Linear)]
    return [_LinearParameters(linear.weight, linear.bias) for linear in linears]
