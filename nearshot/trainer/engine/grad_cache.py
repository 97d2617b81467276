"""The exact gradient of a contrastive batch that is split across micro-batches and ranks.

A contrastive loss couples every row to every other, so plain gradient accumulation is wrong. But
the loss needs only the embeddings, which are small. Gradient caching (Gao et al. 2021) computes the
gradient with respect to the embeddings first, then backpropagates it through the towers one
micro-batch at a time. Each rank backpropagates its own shard in the same way.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nearshot.trainer import distributed
from nearshot.trainer.engine.module import Batch, Features, TrainingModule


def accumulate_gradients(
    module: TrainingModule,
    batch: Batch,
    inputs: Mapping[str, Tensor],
    loss_parameters: Sequence[Tensor] = (),
) -> tuple[Tensor, Features]:
    """Add the gradient of the whole batch's loss to `.grad`, on every rank.

    Args:
        module: The network. Its `micro_batch_size` limits the rows in one forward pass.
        batch: The rows of all ranks, and the loss function.
        inputs: By tower, the inputs for this rank's shard of the rows.
        loss_parameters: The parameters outside `module` that the loss uses.

    Returns:
        The loss and the embeddings of the whole batch, both detached.
    """
    micro_batches = {
        tower: _split_micro_batches(tower_inputs, module.micro_batch_size)
        for tower, tower_inputs in inputs.items()
    }

    # 1. Embed every micro-batch, but keep the activations of each tower's last one only.
    seeds: dict[str, list[int]] = {}
    outputs: dict[str, list[Tensor]] = {}
    for tower, (*earlier_batches, last_batch) in micro_batches.items():
        seeds[tower] = [int(torch.randint(2**62, ())) for _ in earlier_batches]
        with torch.no_grad():
            outputs[tower] = [
                _forward_with_seed(module, tower, micro_batch, seed)
                for micro_batch, seed in zip(earlier_batches, seeds[tower], strict=True)
            ]
        outputs[tower].append(module(tower, last_batch))

    # 2. Compute the whole batch's loss, and its gradient with respect to the embeddings.
    features: dict[str, Tensor] = {}
    for tower, tower_outputs in outputs.items():
        row_count = len(batch.rows_by_tower[tower])
        embeddings = distributed.gather_shards(torch.cat(tower_outputs), row_count)
        features[tower] = embeddings.requires_grad_(tower_outputs[-1].requires_grad)
    loss = batch.compute_loss(features)
    if loss.requires_grad:  # A batch may use only frozen towers.
        # Every rank computes the full gradient of the loss's own parameters, and step 4 sums them.
        (loss / distributed.get_world_size()).backward()

    # 3. Backpropagate through the towers. The last micro-batches go first, to free their memory.
    cached_gradients: dict[str, tuple[Tensor, ...]] = {}
    for tower, embeddings in features.items():
        if embeddings.grad is not None:
            shard_gradient = _get_shard_gradient(embeddings.grad, len(inputs[tower]))
            cached_gradients[tower] = _split_micro_batches(shard_gradient, module.micro_batch_size)
    torch.autograd.backward(
        [outputs[tower][-1] for tower in cached_gradients],
        [gradients[-1] for gradients in cached_gradients.values()],
    )
    for tower, gradients in cached_gradients.items():
        for index, seed in enumerate(seeds[tower]):
            output = _forward_with_seed(module, tower, micro_batches[tower][index], seed)
            output.backward(gradients[index])

    # 4. Sum over the ranks.
    distributed.sum_gradients([*module.parameters(), *loss_parameters])
    return loss.detach(), {tower: embeddings.detach() for tower, embeddings in features.items()}


def seed_torch(seed: int) -> None:
    """Seed only the generators in use. `torch.manual_seed` takes longer than a head's step."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def _split_micro_batches(tensor: Tensor, micro_batch_size: int | None) -> tuple[Tensor, ...]:
    """Split by rows. The short part comes first, because only the last is not recomputed."""
    if micro_batch_size is None:
        return (tensor,)
    first_size = len(tensor) % micro_batch_size or micro_batch_size
    return tensor.tensor_split(list(range(first_size, len(tensor), micro_batch_size)))


def _forward_with_seed(module: TrainingModule, tower: str, inputs: Tensor, seed: int) -> Tensor:
    """Embed `inputs` with dropout and augmentation that a call with the same `seed` repeats."""
    seed_torch(seed)
    embeddings: Tensor = module(tower, inputs)
    return embeddings


def _get_shard_gradient(gradient: Tensor, input_row_count: int) -> Tensor:
    """Return this rank's rows of `gradient`, undoing the division by the world size.

    The padding row of an empty shard gets zeros.
    """
    shard = gradient[distributed.get_shard_slice(len(gradient))] * distributed.get_world_size()
    return shard if len(shard) else gradient.new_zeros(input_row_count, *gradient.shape[1:])
