"""SigLIP's towers with fused weights, and optional token merging for images.

The affine parameters of each block's LayerNorms are folded into the following linear layers, and
the pooling head's constant query into its key projection. That leaves the embeddings unchanged.
Token merging (Bolya et al. 2023) changes them, and is much faster.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nearshot.encoders.checkpoints import MERGING_VARIANT
from nearshot.encoders.torch_backend.model import EncoderModel

MERGE_SCHEDULE = (0, 24, 24, 24, 24, 24, 16, 12, 8, 8, 0, 0)
"""The even number of tokens that each block of `MERGING_VARIANT` removes."""

_PIXEL_MIDPOINT = 127.5  # SigLIP's input is `pixel / 127.5 - 1`.


def build_photo_tower(model: EncoderModel, variant: str) -> nn.Module:
    """Return the module that embeds uint8 pixels for `variant`, which is usually `model` itself."""
    if variant != MERGING_VARIANT:
        return model
    return FusedSiglipVision(model.model.vision_model, MERGE_SCHEDULE)


class FusedSiglipVision(nn.Module):
    """An inference-only equivalent of transformers' SigLIP vision model.

    Args:
        vision_model: The model whose weights are fused or shared.
        merge_schedule: The number of tokens that each block removes. Empty disables merging.
    """

    def __init__(self, vision_model: Any, merge_schedule: Sequence[int] = ()) -> None:
        super().__init__()
        convolution = vision_model.embeddings.patch_embedding
        self.patch_size = convolution.kernel_size[0]
        patch_weight = convolution.weight.permute(0, 2, 3, 1).flatten(1) / _PIXEL_MIDPOINT
        self.patch_projection = _create_linear(patch_weight, convolution.bias)
        self.position_embeddings = vision_model.embeddings.position_embedding.weight

        layers = vision_model.encoder.layers
        merge_counts = merge_schedule or [0] * len(layers)
        self.blocks = nn.ModuleList(map(FusedBlock, layers, merge_counts))
        self.pooling = _AttentionPooling(vision_model.post_layernorm, vision_model.head)
        self.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 `(n, height, width, 3)` pixels to unnormalized `(n, dimension)` embeddings."""
        batch_size, height, width, _ = pixels.shape
        row_count, column_count = height // self.patch_size, width // self.patch_size
        grid = pixels.reshape(batch_size, row_count, self.patch_size, column_count, -1)
        patches = grid.transpose(2, 3).reshape(batch_size, len(self.position_embeddings), -1)
        centered_patches = patches.to(self.position_embeddings.dtype) - _PIXEL_MIDPOINT
        tokens = self.patch_projection(centered_patches) + self.position_embeddings

        token_sizes = None
        for block in self.blocks:
            tokens, token_sizes = block(tokens, token_sizes)
        embeddings: Tensor = self.pooling(tokens, token_sizes)
        return embeddings


class FusedSiglipText(nn.Module):
    """An inference-only equivalent of transformers' SigLIP text model.

    `blocks` excludes the last block, of which only the pooled position is computed.
    """

    def __init__(self, text_model: Any) -> None:
        super().__init__()
        self.token_embedding: nn.Module = text_model.embeddings.token_embedding
        self.position_embeddings = text_model.embeddings.position_embedding.weight
        *layers, last_layer = text_model.encoder.layers
        self.blocks = nn.ModuleList(FusedBlock(layer, merge_count=0) for layer in layers)
        self.last_block = _LastPositionBlock(last_layer)
        self.projection = nn.Sequential(text_model.final_layer_norm, text_model.head)
        self.requires_grad_(False)

    def forward(self, token_ids: Tensor) -> Tensor:
        """Map `(n, context_length)` token ids to unnormalized `(n, dimension)` embeddings."""
        tokens = self.token_embedding(token_ids) + self.position_embeddings
        for block in self.blocks:
            tokens, _ = block(tokens, None)
        embeddings: Tensor = self.projection(self.last_block(tokens))
        return embeddings


class FusedBlock(nn.Module):
    """A pre-norm transformer block that removes `merge_count` tokens between attention and MLP.

    Quantization replaces its linear layers: `qkv` and `out` (attention), `up` and `down` (MLP).
    """

    def __init__(self, layer: Any, merge_count: int) -> None:
        super().__init__()
        attention = layer.self_attn
        self.head_count = attention.num_heads
        self.epsilon = layer.layer_norm1.eps
        self.merge_count = merge_count

        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv: nn.Module = _ParallelLinears(
            [_fold_layer_norm(layer.layer_norm1, projection) for projection in projections]
        )
        self.out: nn.Module = attention.out_proj
        self.up: nn.Module = _fold_layer_norm(layer.layer_norm2, layer.mlp.fc1)
        self.gelu = nn.GELU("tanh")
        self.down: nn.Module = layer.mlp.fc2

    def forward(self, tokens: Tensor, token_sizes: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the new `tokens` and `token_sizes`.

        Args:
            tokens: `(n, token_count, dimension)`.
            token_sizes: `(n, 1, token_count)`, the number of patches merged into each token. None
                before the first merge.
        """
        queries, keys, values = self.qkv(self._standardize_tokens(tokens))
        # Proportional attention: a merged token counts as many times as it has patches.
        attention_bias = None if token_sizes is None else token_sizes.log()[:, None]
        attention_output = F.scaled_dot_product_attention(
            self._split_heads(queries),
            self._split_heads(keys),
            self._split_heads(values),
            attention_bias,
        )
        tokens = tokens + self.out(attention_output.transpose(1, 2).flatten(2))

        if self.merge_count:
            tokens, token_sizes = _merge_tokens(tokens, keys, token_sizes, self.merge_count)

        hidden = self.gelu(self.up(self._standardize_tokens(tokens)))
        return tokens + self.down(hidden), token_sizes

    def _standardize_tokens(self, tokens: Tensor) -> Tensor:
        """LayerNorm without its affine parameters, which are folded into the next layer."""
        return F.layer_norm(tokens, tokens.shape[-1:], eps=self.epsilon)

    def _split_heads(self, projected: Tensor) -> Tensor:
        """Reshape `(n, token_count, dimension)` to `(n, head_count, token_count, head_size)`."""
        batch_size, token_count, _ = projected.shape
        return projected.view(batch_size, token_count, self.head_count, -1).transpose(1, 2)


class _ParallelLinears(nn.ModuleList):
    """Applies each of its layers to the same input."""

    def forward(self, inputs: Tensor) -> list[Tensor]:
        return [linear(inputs) for linear in self]


class _LastPositionBlock(nn.Module):
    """A transformer block that outputs only its last position, as `(n, dimension)`.

    As in `_AttentionPooling`, a single query needs no key or value projection of every token.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer
        attention = layer.self_attn
        head_shape = (attention.num_heads, -1)
        # Each weight is (head_count, head_size, dimension).
        key_weight = attention.k_proj.weight.unflatten(0, head_shape)
        value_weight = attention.v_proj.weight.unflatten(0, head_shape)
        self.key_weight = nn.Parameter(key_weight * attention.scale)
        self.value_weight = nn.Parameter(value_weight.mT.contiguous())

    def forward(self, tokens: Tensor) -> Tensor:
        attention = self.layer.self_attn
        normalized_tokens = self.layer.layer_norm1(tokens)
        query = attention.q_proj(normalized_tokens[:, -1]).unflatten(1, self.key_weight.shape[:2])
        logit_weight = (query.transpose(0, 1) @ self.key_weight).transpose(0, 1)
        logits = logit_weight @ normalized_tokens.mT  # (n, head_count, token_count)
        pooled_tokens = logits.softmax(-1) @ normalized_tokens  # (n, head_count, dimension)
        values = (pooled_tokens.transpose(0, 1) @ self.value_weight).transpose(0, 1).flatten(1)
        last_token = tokens[:, -1] + attention.out_proj(values + attention.v_proj.bias)
        output: Tensor = last_token + self.layer.mlp(self.layer.layer_norm2(last_token))
        return output


class _AttentionPooling(nn.Module):
    """SigLIP's attention pooling head, rearranged to exploit its single, constant query.

    The query is folded into the key projection. The value projection is linear, so it is applied
    once to the pooled token of each attention head, instead of to every token.
    """

    def __init__(self, norm: nn.LayerNorm, head: Any) -> None:
        super().__init__()
        self.norm = norm
        self.head = head
        attention = head.attention
        qkv_shape = (3, attention.num_heads, -1)
        # Each weight is (head_count, head_size, dimension), and each bias (head_count, head_size).
        query_weight, key_weight, value_weight = attention.in_proj_weight.unflatten(0, qkv_shape)
        query_bias, _, value_bias = attention.in_proj_bias.unflatten(0, qkv_shape)

        head_size = query_weight.shape[1]
        query = (query_weight @ head.probe.flatten() + query_bias) / head_size**0.5
        # The key bias shifts all logits of a head equally, so the softmax cancels it.
        self.logit_weight = nn.Parameter(torch.einsum("hs,hsd->hd", query, key_weight))
        self.value_weight = nn.Parameter(value_weight.mT.contiguous())
        self.value_bias = nn.Parameter(value_bias.flatten().clone())

    def forward(self, tokens: Tensor, token_sizes: Tensor | None) -> Tensor:
        tokens = self.norm(tokens)
        logits = F.linear(tokens, self.logit_weight).transpose(1, 2)  # (n, head_count, token_count)
        if token_sizes is not None:
            logits = logits + token_sizes.log()
        pooled_tokens = logits.softmax(-1) @ tokens  # (n, head_count, dimension)
        values = (pooled_tokens.transpose(0, 1) @ self.value_weight).transpose(0, 1).flatten(1)
        attention_output = self.head.attention.out_proj(values + self.value_bias)
        embeddings: Tensor = attention_output + self.head.mlp(self.head.layernorm(attention_output))
        return embeddings


def _merge_tokens(
    tokens: Tensor, keys: Tensor, token_sizes: Tensor | None, merge_count: int
) -> tuple[Tensor, Tensor]:
    """Bipartite soft matching: merge `merge_count` even-indexed tokens into odd-indexed ones.

    Each even token is matched to the odd token with the most similar attention key, and the best
    matches are averaged, weighted by `token_sizes`. Returns the new `tokens` and `token_sizes`.
    """
    keys = F.normalize(keys, dim=-1)
    similarities = keys[:, ::2] @ keys[:, 1::2].transpose(1, 2)  # (n, even_count, odd_count)
    best_similarities, best_odd_indices = similarities.max(dim=-1)
    half_count = best_similarities.shape[1]

    # The output has the odd tokens first, and then the unmerged even ones by ascending similarity.
    output_indices = torch.arange(2 * half_count - merge_count, device=tokens.device)
    unmerged_targets = half_count + best_similarities.argsort(dim=1).argsort(dim=1)
    is_unmerged = unmerged_targets < len(output_indices)
    even_targets = torch.where(is_unmerged, unmerged_targets, best_odd_indices)
    odd_targets = output_indices[:half_count].expand_as(even_targets)
    targets = torch.stack([even_targets, odd_targets], dim=2).flatten(1)  # (n, token_count)

    # (n, output_count, token_count)
    weights = (targets[:, None] == output_indices[:, None]).to(tokens.dtype)
    if token_sizes is not None:
        weights = weights * token_sizes
    merged_sizes = weights.sum(dim=2, keepdim=True)
    return (weights / merged_sizes) @ tokens, merged_sizes.transpose(1, 2)


def _fold_layer_norm(norm: nn.LayerNorm, linear: nn.Linear) -> nn.Linear:
    """Return the layer that applies the affine transform of `norm`, and then `linear`."""
    return _create_linear(linear.weight * norm.weight, linear(norm.bias))


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    out_features, in_features = weight.shape
    linear = nn.Linear(in_features, out_features, device="meta")
    linear.weight = nn.Parameter(weight)
    linear.bias = nn.Parameter(bias)
    return linear
