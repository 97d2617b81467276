"""Calibrate the activation ranges for the default model's static int8 quantization.

The photo tower is calibrated on freely licensed photos, random crops of them, and synthetic images,
and the text tower on model-written texts. Neither set overlaps with flickr8k or grocery/test, on
which `benchmarks encoders` evaluates the result.
"""

from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from PIL import Image
from torch import nn

from benchmarks.support.options import data_option
from benchmarks.support.reporting import log_status
from nearshot.arrays import Ids, Pixels
from nearshot.encoders import checkpoints
from nearshot.encoders.base import Tower
from nearshot.encoders.export import quantization
from nearshot.encoders.export.calibration import measure_activation_ranges
from nearshot.encoders.synthetic_images import generate_images
from nearshot.encoders.torch_backend.fused_siglip import FusedSiglipText, FusedSiglipVision
from nearshot.encoders.torch_backend.model import EncoderModel
from nearshot.media.reader import read_image
from nearshot.registry.stock_queries import CALIBRATION_QUERIES

PUBLISHED_RUNS: list[list[str]] = []  # This modifies the package, and reports no measurement.

IMAGE_SIZE = 224
BATCH_SIZE = 4
SYNTHETIC_IMAGE_COUNT = 32
GROCERY_PHOTO_STRIDE = 80
CROP_FRACTIONS = (1, 0.6, 0.35, 0.2)  # Of each side.
SKIMAGE_NAMES = ("astronaut", "camera", "chelsea", "coffee", "hubble", "motorcycle_left", "rocket")


# Scripts, lengths and symbols that `CALIBRATION_QUERIES` lacks.
EXTRA_TEXTS = (
    "x",
    "?",
    "2019",
    "img_4032.jpg",
    "🎂🎉",
    "this is a photo of a stapler.",
    "a photo of a tin of paint, a type of product",
    "invoice no. 48-1127, total: $1,249.90 (paid 03/11)",
    "https://example.com/albums?id=77&sort=date",
    "eiffel tower, paris, france, summer holiday, 35mm film",
    "where did i park the van?",
    "qwzx vbnk",
    "غروب الشمس فوق الصحراء",
    "बाज़ार में सब्ज़ी बेचती एक महिला",
    "ตลาดน้ำตอนเช้า",
    "한복을 입은 아이들",
    "ένα λευκό σπίτι δίπλα στη θάλασσα",
    "kırmızı bir tramvay",
    "một bát phở nóng",
    "en röd stuga vid sjön",
    "a wide view of a small fishing village early in the morning, with wooden boats pulled up on "
    "the shingle, nets drying on poles, smoke rising from two chimneys, and a man in a blue jumper "
    "carrying a crate towards a lorry",
    "screenshot of a chat in which somebody sends the address of the restaurant, the time of the "
    "booking and a list of who is coming, followed by several replies, a thumbs-up, a map with a "
    "pin, a voice message, and a long paragraph about parking, trains, allergies, presents, the "
    "weather, and what to do if the terrace turns out to be closed for the winter",
    "eine alte frau sitzt am küchentisch und schält äpfel, während draußen vor dem fenster der "
    "erste schnee fällt und die nachbarskinder einen schlitten den hügel hinaufziehen",
    "夕暮れの商店街で、浴衣を着た二人の女性が提灯の下を歩きながら、屋台のたこ焼きを分け合っている。",
    "на вокзале пожилой мужчина с чемоданом смотрит на табло, а рядом девочка кормит голубей",
)


@click.command()
@data_option
@click.option(
    "--tower",
    "towers",
    type=click.Choice(["photo", "text"]),
    multiple=True,
    default=["photo", "text"],
    help="Calibrate only this tower.",
)
def command(data_directory: Path, towers: tuple[Tower, ...]) -> None:
    """Regenerate the activation ranges in nearshot/encoders/export/."""
    model = EncoderModel.load(checkpoints.fetch_checkpoint(checkpoints.DEFAULT_CHECKPOINT))
    if "photo" in towers:
        photo_pixels = np.stack(list(_iter_calibration_crops(data_directory)))
        synthetic_pixels = generate_images(SYNTHETIC_IMAGE_COUNT, IMAGE_SIZE, IMAGE_SIZE, seed=1)
        pixels = np.concatenate([photo_pixels, synthetic_pixels])
        _calibrate_tower("photo", FusedSiglipVision(model.model.vision_model), pixels)
    if "text" in towers:
        token_ids = model.create_tokenizer()([*CALIBRATION_QUERIES, *EXTRA_TEXTS])
        _calibrate_tower("text", FusedSiglipText(model.model.text_model), token_ids)


def _calibrate_tower(tower: Tower, module: nn.Module, inputs: Pixels | Ids) -> None:
    ranges = measure_activation_ranges(module, torch.from_numpy(inputs).split(BATCH_SIZE))
    arrays: dict[str, Any] = {key: tensor.half().numpy() for key, tensor in ranges.items()}
    np.savez_compressed(quantization.RANGES_PATHS[tower], **arrays)
    log_status(f"Calibrated the {tower} tower on {len(inputs)} inputs.")


def _iter_calibration_crops(data_directory: Path) -> Iterator[Pixels]:
    """Yield each large photo at every crop fraction, and then a few uncropped grocery photos."""
    skimage_directory = Path(str(files("skimage") / "data"))
    large_paths = [
        *sorted((data_directory / "camera").glob("*/*.*")),
        *(next(skimage_directory.glob(f"{name}*")) for name in SKIMAGE_NAMES),
        data_directory / "formats/avif/kimono.avif",
        data_directory / "formats/orientation/Landscape_1.jpg",
    ]
    grocery_paths = sorted((data_directory / "grocery/train").glob("*/*"))[::GROCERY_PHOTO_STRIDE]
    rng = np.random.default_rng(0)
    for path in large_paths + grocery_paths:
        image = read_image(path, min_short_side=1024).image
        for fraction in CROP_FRACTIONS if path in large_paths else (1,):
            crop_size = np.array(image.size) * fraction
            left, top = rng.random(2) * (image.size - crop_size)
            box = (left, top, left + crop_size[0], top + crop_size[1])
            yield np.asarray(image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR, box))
