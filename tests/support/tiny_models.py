"""Tiny checkpoints of the real architectures, with seeded random weights, built offline.

Each has the same bytes every time, so one conversion serves every test that shares a cache.
"""

import io
import json
import string

DIMENSION = 64
IMAGE_SIZE = 32
TEXT_LENGTH = 16

TOKENIZER_CORPUS = (
    "a an the of on in and photo picture dog cat bird car tree beach sky red green blue yellow "
    "black white grey orange purple square circle triangle stripes dots noise"
)
_TRANSFORMER_CONFIG = {"hidden_size": DIMENSION, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION_CONFIG = {
    **_TRANSFORMER_CONFIG,
    "intermediate_size": 128,
    "image_size": IMAGE_SIZE,
    "patch_size": 8,
}
_TEXT_CONFIG = {
    **_TRANSFORMER_CONFIG,
    "intermediate_size": 128,
    "max_position_embeddings": TEXT_LENGTH,
}
_CENTER_CROP_CONFIG = {
    "do_center_crop": True,
    "crop_size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE},
    "resample": 3,
}


def make_siglip(directory, seed=0):
    import sentencepiece

    tokenizer_model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TOKENIZER_CORPUS, string.ascii_lowercase]),
        model_writer=tokenizer_model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        num_threads=1,
        minloglevel=2,
    )
    text_config = {
        **_TEXT_CONFIG,
        "vocab_size": 400,
        "pad_token_id": 0,
        "bos_token_id": 2,
        "eos_token_id": 1,
    }
    model = _build_model("siglip", seed, text_config=text_config, vision_config=_VISION_CONFIG)
    model.logit_scale.data.fill_(3.0)
    model.logit_bias.data.fill_(-5.0)
    _save_checkpoint(
        model, directory, "Siglip", size={"height": IMAGE_SIZE, "width": IMAGE_SIZE}, resample=2
    )
    (directory / "tokenizer.model").write_bytes(tokenizer_model.getvalue())
    (directory / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    return directory


def make_clip(directory, seed=0, dimension=32):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    byte_symbols = sorted(ByteLevel.alphabet())
    tokens = [
        *byte_symbols,
        *(f"{x}</w>" for x in byte_symbols),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    text_config = {
        **_TEXT_CONFIG,
        "vocab_size": len(tokens),
        "bos_token_id": 512,
        "eos_token_id": 513,
    }
    model = _build_model(
        "clip",
        seed,
        text_config=text_config,
        vision_config=_VISION_CONFIG,
        projection_dim=dimension,
    )
    _save_checkpoint(
        model, directory, "CLIP", size={"shortest_edge": IMAGE_SIZE}, **_CENTER_CROP_CONFIG
    )
    CLIPTokenizer({token: i for i, token in enumerate(tokens)}, []).save_pretrained(directory)
    return directory


def make_dinov2(directory, seed=0):
    model = _build_model("dinov2", seed, **_TRANSFORMER_CONFIG, image_size=IMAGE_SIZE, patch_size=8)
    _save_checkpoint(
        model, directory, "Bit", size={"shortest_edge": IMAGE_SIZE + 4}, **_CENTER_CROP_CONFIG
    )
    return directory


def _build_model(model_type, seed, **config):
    import torch
    from transformers import AutoConfig, AutoModel

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModel.from_config(AutoConfig.for_model(model_type, **config))


def _save_checkpoint(model, directory, processor_prefix, **preprocessor_config):
    model.save_pretrained(directory)
    preprocessor_config |= {"image_mean": [0.5, 0.45, 0.4], "image_std": [0.5, 0.4, 0.45]}
    preprocessor_config["image_processor_type"] = f"{processor_prefix}ImageProcessor"
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
