"""Seeded images of shapes, lines and text, for validating and calibrating converted models."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from nearshot.arrays import Pixels

_CHARACTERS = list("abcdefghijklmnop RSTUVW 0123")


def generate_images(count: int, height: int, width: int, seed: int = 0) -> Pixels:
    """Return `(count, height, width, 3)` images. Image `i` depends only on `seed` and `i`.

    They vary from flat and clean to cluttered, blurred and noisy, to cover a wide range of
    activations.
    """
    images = []
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        images.append(_generate_image(rng, height, width))
    return np.stack(images)


def _generate_image(rng: np.random.Generator, height: int, width: int) -> Pixels:
    grid_side = int(rng.choice([1, 2, 3, 8, 32]))
    background = _sample_colors(rng, grid_side, grid_side)
    image = Image.fromarray(background).resize((width, height))

    canvas = ImageDraw.Draw(image)
    shape_count = rng.choice([3, 10, 40, 300])
    for _ in range(shape_count):
        _draw_random_shape(canvas, rng, height, width)

    blur_radius = float(rng.choice([0, 0, 0.6, 2]))
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(blur_radius)))
    noise_std = rng.choice([0, 0, 4, 20])
    noise = rng.normal(0, noise_std, (height, width, 1))
    pixels: Pixels = (blurred + noise).clip(0, 255).astype(np.uint8)
    return pixels


def _draw_random_shape(
    canvas: ImageDraw.ImageDraw, rng: np.random.Generator, height: int, width: int
) -> None:
    center = rng.random(2) * (width, height)
    radius = float(3 + height * rng.random() ** 3 / 2)
    color = tuple(_sample_colors(rng).tolist())
    coordinates = rng.normal(center, radius, (4, 2)).ravel().tolist()  # x0, y0, ..., x3, y3
    match rng.integers(4):
        case 0:
            canvas.circle(center.tolist(), radius, color)
        case 1:
            canvas.polygon(coordinates, color)
        case 2:
            canvas.line(coordinates, color, width=int(rng.integers(1, 5)))
        case _:
            text = "".join(rng.choice(_CHARACTERS, 12))
            position = coordinates[0], coordinates[1]
            canvas.text(position, text, color, font_size=int(8 + radius / 3))


def _sample_colors(rng: np.random.Generator, *shape: int) -> Pixels:
    """Return `(*shape, 3)` colors: uniform gray levels, with low or high saturation."""
    chroma_std = rng.choice([15, 70])
    chroma = rng.normal(0, chroma_std, (*shape, 3))
    gray_levels = rng.uniform(0, 255, (*shape, 1))
    return (gray_levels + chroma).clip(0, 255).astype(np.uint8)
