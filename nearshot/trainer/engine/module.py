"""The base class of everything that the loop trains, and the batch that it trains on.

A batch refers to samples by row index, and a module maps rows to embeddings. The same sampler,
miner and loop therefore train a head on stored embeddings and a whole encoder on pixels.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from nearshot.arrays import Ids, Vectors, l2_normalize
from nearshot.trainer import distributed

PREFETCH_DEPTH = 2
DEFAULT_INFERENCE_BATCH_SIZE = 4096

Features = Mapping[str, Tensor]
"""By tower, the `(N, D)` embeddings of a batch's rows, in order."""


@dataclass(frozen=True)
class Batch:
    """The rows that each tower embeds in one step, and the loss as a function of the embeddings."""

    rows_by_tower: Mapping[str, Ids]
    compute_loss: Callable[[Features], Tensor]


class TrainingModule(nn.Module):
    """A network that embeds dataset rows. A subclass defines `forward(tower, inputs)`.

    A tower is "photo" or "text". The self-supervised modules add "view" and "key".

    Args:
        device: The device of the parameters.
        search_device: The `--device` value for the miner's k-NN search. The default is `device`.
        micro_batch_size: The maximum number of rows whose activations fit in memory. Larger batches
            use gradient caching. None means no limit.
        use_prefetch: Whether `load_inputs` is slow enough to be worth a background thread.
    """

    def __init__(
        self,
        *,
        device: str | torch.device = "cpu",
        search_device: str | None = None,
        micro_batch_size: int | None = None,
        use_prefetch: bool = False,
    ) -> None:
        super().__init__()
        self.device = torch.device(device)
        self.search_device = search_device or self.device.type
        self.micro_batch_size = micro_batch_size
        self.use_prefetch = use_prefetch

    def load_inputs(self, tower: str, rows: Ids) -> Tensor:
        """Return the inputs of `forward` for `rows`. They must not depend on the weights."""
        return torch.tensor(rows)

    def update_running_state(self, batch: Batch, features: Features) -> None:
        """Update the state that has no gradient. The loop calls this after each optimizer step."""

    def get_running_state(self) -> list[Tensor]:
        """Return the tensors that change during training without a gradient, for checkpoints."""
        return []

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that require a gradient, by name."""
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    def load_shard_inputs(self, tower: str, rows: Ids) -> Tensor:
        """Return the inputs for this rank's shard of `rows`.

        With fewer rows than ranks, a shard may be empty. It then gets one padding row whose output
        is discarded, so that every rank runs the same towers and all-reduces the same gradients.
        """
        shard_rows = rows[distributed.get_shard_slice(len(rows))]
        return self.load_inputs(tower, shard_rows if len(shard_rows) else rows[:1])

    def prefetch[Item, Loaded](
        self, load_item: Callable[[Item], Loaded], items: Iterable[Item]
    ) -> Iterator[Loaded]:
        """Map `load_item` over `items` in order, on a background thread if `use_prefetch`."""
        if not self.use_prefetch:
            yield from map(load_item, items)
            return
        # `map_in_threads` yields every finished result before it submits more, so its queue would
        # run empty every few steps. Here the thread stays `PREFETCH_DEPTH` items ahead.
        with ThreadPoolExecutor(1) as executor:
            pending: deque[Future[Loaded]] = deque()
            for item in items:
                pending.append(executor.submit(load_item, item))
                if len(pending) > PREFETCH_DEPTH:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()


@torch.no_grad()
def embed_rows(module: TrainingModule, tower: str, rows: Ids) -> Vectors:
    """Return L2-normalized `(len(rows), D)` embeddings in eval mode. Every rank must call this."""
    was_training = module.training
    module.eval()
    rows_per_rank = module.micro_batch_size or DEFAULT_INFERENCE_BATCH_SIZE
    batch_size = rows_per_rank * distributed.get_world_size()
    row_batches = np.split(rows, range(batch_size, len(rows), batch_size))
    input_batches = module.prefetch(
        lambda batch_rows: module.load_shard_inputs(tower, batch_rows), row_batches
    )
    embeddings = []
    for batch_rows, inputs in zip(row_batches, input_batches, strict=True):
        embeddings.append(distributed.gather_shards(module(tower, inputs), len(batch_rows)).cpu())
    module.train(was_training)
    return l2_normalize(torch.cat(embeddings).numpy())
