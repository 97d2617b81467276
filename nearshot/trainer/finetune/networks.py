"""The networks that a run can start from, and the selection of their trainable weights."""

import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import transformers
from torch import nn

from nearshot.encoders.base import Tower
from nearshot.encoders.tokenizer import normalize_text
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.errors import UsageError
from nearshot.trainer.config import TuningMethod

LORA_RANK = 16
SCRATCH_IMAGE_SIZE = 64
SCRATCH_VOCABULARY_SIZE = 2048  # Plus one token per distinct character.
MAX_TOKENIZER_SENTENCES = 100_000

_SUBMODULE_PREFIXES = {"photo": ("vision_", "visual_"), "text": ("text_",)}


def load_pretrained(checkpoint_directory: Path, *, keep_text_tower: bool) -> EncoderModel:
    """Load a checkpoint, optionally without its text tower.

    A text tower that takes no part in training would lose its alignment with the photo tower.
    """
    model = EncoderModel.load(checkpoint_directory)
    if model.has_text_tower and not keep_text_tower:
        return EncoderModel(model.model.vision_model, model.preprocessor_config)
    return model


def create_small_resnet() -> EncoderModel:
    """Return a randomly initialized ResNet with two bottleneck blocks.

    Within minutes of CPU time, a wide network learns more than a deep one.
    """
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 512], depths=[1, 1])
    preprocessor_config = create_preprocessor_config(SCRATCH_IMAGE_SIZE)
    return EncoderModel(transformers.ResNetModel(config), preprocessor_config)


def create_small_siglip(texts: Sequence[str], tokenizer_directory: Path) -> EncoderModel:
    """Return a small random SigLIP. Its tokenizer is trained on `texts`, and saved in a directory.

    `tokenizer_directory` must exist for as long as the model is in use.
    """
    layer_config = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        vision_config={
            **layer_config,
            "num_hidden_layers": 3,
            "image_size": SCRATCH_IMAGE_SIZE,
            "patch_size": 8,
        },
        text_config={
            **layer_config,
            "num_hidden_layers": 2,
            "max_position_embeddings": 32,
            **train_tokenizer(texts, tokenizer_directory),
        },
    )
    model = transformers.SiglipModel(config)
    model.logit_scale.data.fill_(10).log_()  # Both as in Zhai et al. 2023, section 3.2.
    model.logit_bias.data.fill_(-10)
    return EncoderModel(model, create_preprocessor_config(SCRATCH_IMAGE_SIZE), tokenizer_directory)


def train_tokenizer(texts: Sequence[str], output_directory: Path) -> dict[str, int]:
    """Train and save a SentencePiece BPE tokenizer. Return its entries for a text config."""
    import sentencepiece

    characters: set[str] = set()
    for text in texts:
        characters.update(normalize_text(text))
    stride = 1 + len(texts) // MAX_TOKENIZER_SENTENCES
    model_buffer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(normalize_text, texts[::stride]),
        model_writer=model_buffer,
        model_type="bpe",
        vocab_size=SCRATCH_VOCABULARY_SIZE + len(characters),
        hard_vocab_limit=False,
        byte_fallback=True,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        num_threads=1,
        minloglevel=2,
    )
    model_proto = model_buffer.getvalue()
    (output_directory / "tokenizer.model").write_bytes(model_proto)
    (output_directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    vocabulary_size = len(sentencepiece.SentencePieceProcessor(model_proto=model_proto))
    return {"vocab_size": vocabulary_size, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}


def create_preprocessor_config(image_size: int) -> dict[str, object]:
    """Return a config that resizes to a square, without cropping, and scales values to [-1, 1]."""
    return {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": image_size, "width": image_size},
        "resample": 2,  # Bilinear.
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }


def prepare_for_tuning(
    model: EncoderModel, method: TuningMethod, trainable_towers: Sequence[Tower]
) -> Callable[[], object]:
    """Freeze `model` except for `trainable_towers`, or except for new LoRA adapters in them.

    Returns:
        A function to call before saving, which merges any adapters into the weights.

    Raises:
        UsageError: `method` is "lora", and the towers have no linear layer.
    """
    tower_modules = _get_tower_modules(model, trainable_towers)
    if method == "lora":
        return _add_lora_adapters(model, tower_modules)
    model.requires_grad_(False)
    for tower_module in tower_modules:
        tower_module.requires_grad_(True)
    if model.has_text_tower:
        # The token embeddings are half of SigLIP 2, and a run sees too few tokens to improve them.
        model.model.text_model.get_input_embeddings().requires_grad_(False)
    return lambda: None


def _add_lora_adapters(model: EncoderModel, tower_modules: list[nn.Module]) -> Callable[[], object]:
    """Add a trainable low-rank update to each linear layer (Hu et al. 2021, "LoRA")."""
    import peft

    tower_layers: set[nn.Module] = set()
    for tower_module in tower_modules:
        tower_layers.update(tower_module.modules())
    # The exact type excludes the output projection of nn.MultiheadAttention, a subclass whose
    # weight is read without calling its forward.
    target_names = [
        name
        for name, layer in model.model.named_modules()
        if layer in tower_layers and type(layer) is nn.Linear
    ]
    if not target_names:
        raise UsageError(
            "--tune lora needs linear layers, and this model has none. Use --tune full."
        )
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=target_names)
    lora_model = peft.LoraModel(model.model, config, "default")
    for layer in lora_model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # Autocast would immediately undo the cast.
    return lora_model.merge_and_unload


def _get_tower_modules(model: EncoderModel, towers: Sequence[Tower]) -> list[nn.Module]:
    """Return the submodules of `towers`, including their projections."""
    if not model.has_text_tower:
        return [model.model]
    return [
        child
        for name, child in model.model.named_children()
        if any(name.startswith(_SUBMODULE_PREFIXES[tower]) for tower in towers)
    ]
