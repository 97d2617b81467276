"""Small synthetic versions of the benchmark datasets and of the default model."""

import csv
import io
import json
import shutil

import numpy as np
import pillow_heif
from PIL import Image

from tests.support.images import make_image
from tests.support.scenes import make_scene

FLICKR_PHOTO_COUNT = 20
CAPTIONS_PER_PHOTO = 3
# `heads` searches for "milk" and "juice", and `tuning` selects the first two names by pattern.
CLASS_COLORS = {
    "Arla-Standard-Milk": (200, 60, 60),
    "Garant-Fresh-Milk": (60, 200, 60),
    "Apple-Juice": (60, 60, 200),
    "Orange-Juice": (220, 140, 30),
    "Banana": (220, 220, 60),
    "Kiwi": (40, 120, 120),
}
PHOTOS_PER_CLASS = {"train": 16, "test": 4}  # `claims` samples batches of 96 training photos.
UKBENCH_OBJECT_COUNT = 2


def write_datasets(data_directory):
    """Write the directories that docs/benchmarks.md describes, except the RAW samples."""
    _write_flickr(data_directory / "flickr8k")
    _write_grocery(data_directory / "grocery")
    for index in range(4 * UKBENCH_OBJECT_COUNT):
        object_index, view_index = divmod(index, 4)
        directory_name = "other_views" if view_index else "first_view"
        path = data_directory / "ukbench" / directory_name / f"ukbench{index:05}.jpg"
        _save_image(make_scene(100 + object_index).rotate(20 * view_index), path)

    _save_image(make_scene(200), data_directory / "camera/jpeg/Nikon D90.jpg")
    _save_image(make_scene(201), data_directory / "formats/orientation/Landscape_1.jpg")
    _save_image(make_scene(202), data_directory / "formats/avif/kimono.avif", speed=10)
    heic_buffer = io.BytesIO()
    pillow_heif.from_pillow(make_image(203)).save(heic_buffer)
    (data_directory / "camera/heic").mkdir()
    (data_directory / "camera/heic/photo.heic").write_bytes(heic_buffer.getvalue())


def _write_flickr(directory):
    names = [f"10{index:02}.jpg" for index in range(FLICKR_PHOTO_COUNT)]
    for index, name in enumerate(names):
        _save_image(make_scene(index, (160, 160)), directory / "photos" / name)
    for file_name, subject in (("captions.csv", "a dog"), ("captions_ja.csv", "犬")):
        with open(directory / file_name, "w", encoding="utf-8", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow(["image", "caption"])
            for index, name in enumerate(names):
                for caption_index in range(CAPTIONS_PER_PHOTO):
                    writer.writerow([f"photos/{name}", f"{subject} {index} {caption_index}"])


def _write_grocery(directory):
    rng = np.random.default_rng(0)
    for split_name, photo_count in PHOTOS_PER_CLASS.items():
        for class_name, color in CLASS_COLORS.items():
            for index in range(photo_count):
                texture = make_image(rng.integers(2**32))
                image = Image.blend(texture, Image.new("RGB", texture.size, color), 0.4)
                _save_image(image, directory / split_name / class_name / f"{index}.jpg")


def _save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=92, **options)


def write_default_model(directory, tiny_model):
    """Write the tiny SigLIP with the default model's input shapes: 196 patches and 64 tokens."""
    import torch
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(tiny_model)
    config.vision_config.update({"image_size": 224, "patch_size": 16})
    config.text_config.max_position_embeddings = 64
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModel.from_config(config)
    model.logit_scale.data.fill_(3.0)
    model.logit_bias.data.fill_(-5.0)
    model.save_pretrained(directory)

    preprocessor_config = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": 224, "width": 224},
        "resample": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    shutil.copyfile(tiny_model / "tokenizer_config.json", directory / "tokenizer_config.json")
    # The fp32 baselines load the tokenizer with transformers, which expects this file name.
    shutil.copyfile(tiny_model / "tokenizer.model", directory / "spiece.model")
    return directory
