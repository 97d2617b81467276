"""Measurement of the activation ranges that static int8 quantization needs."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from nearshot.encoders.export.quantization import LINEAR_LAYER_NAMES


@torch.no_grad()
def measure_activation_ranges(tower: nn.Module, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Run `tower` on `batches`, and record the input statistics of each quantized linear layer.

    Args:
        tower: A module whose `blocks` are `FusedBlock`s.
        batches: Equally sized inputs of `tower`.

    Returns:
        By "{block index}.{layer name}", the `(3, channel_count)` minimum, maximum and mean.
    """
    statistics_by_layer: dict[str, list[Tensor]] = defaultdict(list)

    def record_input(layer_key: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        activations = inputs[0].flatten(0, 1).float()  # (batch * tokens, channels)
        batch_statistics = [activations.amin(0), activations.amax(0), activations.mean(0)]
        statistics_by_layer[layer_key].append(torch.stack(batch_statistics))

    hook_handles = []
    for block_index, block in enumerate(tower.get_submodule("blocks").children()):
        for layer_name in LINEAR_LAYER_NAMES:
            hook = partial(record_input, f"{block_index}.{layer_name}")
            hook_handles.append(block.get_submodule(layer_name).register_forward_pre_hook(hook))
    for batch in batches:
        tower(batch)
    for handle in hook_handles:
        handle.remove()

    ranges_by_layer = {}
    for layer_key, statistics in statistics_by_layer.items():
        minima, maxima, means = torch.stack(statistics, dim=1)  # Each is (batches, channels).
        ranges_by_layer[layer_key] = torch.stack([minima.amin(0), maxima.amax(0), means.mean(0)])
    return ranges_by_layer
