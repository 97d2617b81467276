"""A checkpoint as a torch module, which CUDA inference, fine-tuning and conversion all use."""

import json
import shutil
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from nearshot.encoders.base import EncoderSpec
from nearshot.encoders.checkpoints import TOKENIZER_FILENAMES
from nearshot.encoders.tokenizer import Tokenizer
from nearshot.errors import NearshotError, UsageError
from nearshot.media.transforms import ResizeTransform

_DUAL_ENCODER_MODEL_TYPES = ("siglip", "clip")
_PREPROCESSOR_FILENAME = "preprocessor_config.json"


class EncoderModel(nn.Module):
    """Wraps a transformers model so that it outputs L2-normalized float32 embeddings.

    Args:
        model: A SigLIP or CLIP model, or an image-only model that has a `pooler_output`.
        preprocessor_config: The content of `preprocessor_config.json`.
        tokenizer_directory: The directory of the tokenizer files, if there is a text tower.
    """

    mean: Tensor  # (3, 1, 1)
    std: Tensor  # (3, 1, 1)

    def __init__(
        self,
        model: Any,
        preprocessor_config: dict[str, Any],
        tokenizer_directory: Path | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.preprocessor_config = preprocessor_config
        self.tokenizer_directory = tokenizer_directory
        self.transform = ResizeTransform.from_config(preprocessor_config)
        self.has_text_tower = model.config.model_type in _DUAL_ENCODER_MODEL_TYPES
        self.context_length = 0
        if self.has_text_tower:
            self.context_length = model.config.text_config.max_position_embeddings

        mean, std = 0.0, 1.0
        if preprocessor_config.get("do_normalize", True):
            mean, std = preprocessor_config["image_mean"], preprocessor_config["image_std"]
        self.register_buffer("mean", _expand_to_channels(mean), persistent=False)
        self.register_buffer("std", _expand_to_channels(std), persistent=False)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load a checkpoint in float32 and evaluation mode, without running code from it.

        Raises:
            NearshotError: The files are unreadable.
            UsageError: The model type is unsupported, or the checkpoint lacks some weights.
        """
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        try:
            model, loading_info = transformers.AutoModel.from_pretrained(
                directory,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                output_loading_info=True,
                use_kernels=False,  # On CUDA, transformers would download kernels from the Hub.
            )
            preprocessor_config = json.loads((directory / _PREPROCESSOR_FILENAME).read_bytes())
            encoder_model = cls(model, preprocessor_config, directory).eval()
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            cause = str(error).partition("\n")[0]
            raise NearshotError(
                f"Could not read the model in {directory}: {cause} "
                "If it is damaged, delete it and download it again."
            ) from error

        if not encoder_model.has_text_tower and model.main_input_name != "pixel_values":
            raise UsageError(
                f"model_type {model.config.model_type!r} is not supported. "
                "Choose a SigLIP, CLIP or image-only model."
            )
        missing_keys = loading_info["missing_keys"]
        if missing_keys:  # transformers has initialized these randomly.
            raise UsageError(
                f"The model in {directory} has no weights for {min(missing_keys)}. "
                "Choose another model."
            )
        return encoder_model

    def save(self, directory: Path) -> None:
        """Write a checkpoint that `load` can read. LoRA adapters must have been merged."""
        self.model.save_pretrained(directory)
        config_json = json.dumps(self.preprocessor_config, indent=2)
        (directory / _PREPROCESSOR_FILENAME).write_text(config_json)
        if self.has_text_tower and self.tokenizer_directory:
            copy_tokenizer_files(self.tokenizer_directory, directory)

    def create_tokenizer(self) -> Tokenizer:
        """Load the tokenizer of a model that has a text tower."""
        assert self.tokenizer_directory is not None
        return Tokenizer(self.tokenizer_directory, self.context_length)

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Return `(n, dimension)` image embeddings.

        Args:
            pixels: uint8 `(n, height, width, 3)`, or floats from 0 to 1 `(n, 3, height, width)`.
        """
        if not pixels.is_floating_point():
            pixels = pixels.permute(0, 3, 1, 2).float() / 255
        pixel_values = ((pixels - self.mean) / self.std).to(self.model.dtype)
        photo_tower = self.model.get_image_features if self.has_text_tower else self.model
        features = photo_tower(pixel_values=pixel_values).pooler_output
        return F.normalize(features.flatten(1).float(), dim=-1)

    def embed_tokens(self, token_ids: Tensor) -> Tensor:
        """Map `(n, context_length)` token ids to `(n, dimension)` text embeddings."""
        # No attention mask: SigLIP was trained without one, and CLIP's attention is causal.
        features = self.model.get_text_features(input_ids=token_ids).pooler_output
        return F.normalize(features.float(), dim=-1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Call `embed_tokens` for 2-dimensional `inputs`, and `embed_pixels` otherwise."""
        return self.embed_tokens(inputs) if inputs.dim() == 2 else self.embed_pixels(inputs)

    @torch.no_grad()
    def compute_spec(self) -> EncoderSpec:
        """Return the spec, without a match threshold. It runs the model, so call `eval` first."""
        batch_shape = (1, self.transform.height, self.transform.width, 3)
        black_image = torch.zeros(batch_shape, dtype=torch.uint8, device=self.mean.device)
        dimension = self.embed_pixels(black_image).shape[1]
        if not self.has_text_tower:
            return EncoderSpec(dimension, self.transform)
        logit_scale = float(self.model.logit_scale.exp())
        logit_bias = float(getattr(self.model, "logit_bias", 0))  # CLIP has none.
        return EncoderSpec(dimension, self.transform, self.context_length, logit_scale, logit_bias)


def copy_tokenizer_files(source_directory: Path, output_directory: Path) -> None:
    """Copy those of `TOKENIZER_FILENAMES` that exist in `source_directory`."""
    for filename in TOKENIZER_FILENAMES:
        if (source_directory / filename).exists():
            shutil.copyfile(source_directory / filename, output_directory / filename)


def _expand_to_channels(values: float | list[float]) -> Tensor:
    """Return a scalar, or one value per RGB channel, as a `(3, 1, 1)` tensor."""
    return torch.tensor(values).expand(3).reshape(3, 1, 1).clone()
