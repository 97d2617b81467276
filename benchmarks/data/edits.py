"""Seeded image transforms that produce copies and edits, and text pages that only look alike.

The keys of the tables are stored in `truth.json`. Their order, and the order of the random draws,
determine the generated sets.
"""

from collections.abc import Callable
from io import BytesIO
from random import Random
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

RandomTransform = Callable[[Image.Image, Random], Image.Image]
"""Returns a variant of an RGB image, and does not modify its argument."""

RESAMPLING_FILTERS = (Image.Resampling.LANCZOS, Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)
CENTER_ANCHOR = "mm"  # Pillow's text anchor: the middle, both horizontally and vertically.
REC_601_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


class VariantRecipe(NamedTuple):
    """A transform, the file suffix to save its result with, and the qualities to sample from."""

    transform: RandomTransform
    suffix: str
    qualities: range


def round_trip(image: Image.Image, image_format: str = "JPEG", **save_options: Any) -> Image.Image:
    """Encode `image` in memory, and decode it again."""
    buffer = BytesIO()
    image.save(buffer, image_format, **save_options)
    return Image.open(buffer).convert("RGB")


def keep_pixels(image: Image.Image, rng: Random) -> Image.Image:
    """The identity transform, for a copy that differs only in its encoding."""
    return image


def rescale(image: Image.Image, x_scale: float, y_scale: float, rng: Random) -> Image.Image:
    """Resize `image` by the two factors, with a random resampling filter."""
    size = round(image.width * x_scale), round(image.height * y_scale)
    return image.resize(size, rng.choice(RESAMPLING_FILTERS))


def make_random_resize(min_scale: float, max_scale: float) -> RandomTransform:
    """Return a transform that scales both axes by one uniformly sampled factor."""

    def resize_randomly(image: Image.Image, rng: Random) -> Image.Image:
        scale = rng.uniform(min_scale, max_scale)
        return rescale(image, scale, scale, rng)

    return resize_randomly


def stretch_vertically(image: Image.Image, rng: Random) -> Image.Image:
    """Multiply or divide the height by 1.1 to 1.4."""
    y_scale = rng.uniform(1.1, 1.4) ** rng.choice([-1, 1])
    return rescale(image, 1, y_scale, rng)


def crop_randomly(
    image: Image.Image, rng: Random, min_fraction: float, max_fraction: float
) -> Image.Image:
    """Crop at a random position, to an independently sampled fraction of each side."""
    width = round(image.width * rng.uniform(min_fraction, max_fraction))
    height = round(image.height * rng.uniform(min_fraction, max_fraction))
    left = rng.randint(0, image.width - width)
    top = rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def add_title(image: Image.Image, rng: Random) -> Image.Image:
    """Draw a short line of small text, with a random position and color."""
    titled = image.copy()
    font = ImageFont.load_default(max(10, image.height // rng.randint(12, 30)))
    position = image.width * rng.uniform(0, 0.6), image.height * rng.uniform(0, 0.9)
    color = rng.choice(["white", "black", "red"])
    ImageDraw.Draw(titled).text(position, "Lisbon, day 3", color, font)
    return titled


def add_watermark(image: Image.Image, rng: Random) -> Image.Image:
    """Overlay large, rotated, semi-transparent text on the center."""
    overlay = Image.new("RGBA", image.size)
    font = ImageFont.load_default(image.width // 7)
    center = image.width / 2, image.height / 2
    color = (255, 255, 255, rng.randint(60, 130))
    draw = ImageDraw.Draw(overlay)
    draw.text(center, "© PROOF", color, font, CENTER_ANCHOR, stroke_width=1, stroke_fill=0)
    overlay = overlay.rotate(rng.uniform(0, 35), Image.Resampling.BICUBIC)
    return Image.alpha_composite(image.convert("RGBA"), overlay).convert("RGB")


def add_meme_text(image: Image.Image, rng: Random) -> Image.Image:
    """Draw outlined white text along the top and the bottom."""
    captioned = image.copy()
    draw = ImageDraw.Draw(captioned)
    font = ImageFont.load_default(image.width // 11)
    for y_fraction, text in (0.1, "WHEN YOU FIND"), (0.9, f"{rng.randint(2, 99)} MORE COPIES"):
        position = image.width / 2, image.height * y_fraction
        draw.text(position, text, "white", font, CENTER_ANCHOR, stroke_width=2, stroke_fill="black")
    return captioned


def retouch_spot(image: Image.Image, rng: Random) -> Image.Image:
    """Blur one small disc around a pixel in the top 2% of local contrast, like a healing brush."""
    radius = max(3, image.width // 80)
    blurred = image.filter(ImageFilter.GaussianBlur(2 * radius))
    contrast = np.abs(np.asarray(image.convert("L"), float) - np.asarray(blurred.convert("L")))
    candidate_pixels = np.argwhere(contrast >= np.quantile(contrast, 0.98))
    y, x = candidate_pixels[rng.randrange(len(candidate_pixels))]
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).circle((int(x), int(y)), radius, 255)
    return Image.composite(blurred, image, mask.filter(ImageFilter.GaussianBlur(1)))


def apply_vintage_filter(image: Image.Image, rng: Random) -> Image.Image:
    """Blend in a sepia tone, and add a vignette."""
    sepia = ImageOps.colorize(image.convert("L"), "#2a1705", "#fff2d0")
    vignette = ImageOps.invert(Image.radial_gradient("L")).point(lambda level: 110 + level * 0.6)
    toned = Image.blend(image, sepia, rng.uniform(0.5, 1))
    return Image.composite(toned, Image.new("RGB", image.size), vignette.resize(image.size))


def shift_white_balance(image: Image.Image, rng: Random) -> Image.Image:
    """Raise red and lower blue by 4% to 10%."""
    gain = rng.uniform(0.04, 0.1)
    return image.convert("RGB", (1 + gain, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1 - gain, 0))


def adjust_gamma(image: Image.Image, rng: Random) -> Image.Image:
    """Apply a gamma of 1.15 to 1.8, or its reciprocal."""
    gamma = rng.uniform(1.15, 1.8) ** rng.choice([-1, 1])
    return image.point(lambda level: round(255 * (level / 255) ** gamma))


def add_noise(
    image: Image.Image, rng: Random, min_sigma: float = 8, max_sigma: float = 18
) -> Image.Image:
    """Add Gaussian luminance noise. Its standard deviation is sampled, in 8-bit levels."""
    noise_rng = np.random.default_rng(rng.getrandbits(32))
    noise = noise_rng.normal(0, rng.uniform(min_sigma, max_sigma), (image.height, image.width, 1))
    return Image.fromarray(np.clip(np.asarray(image) + noise.round(), 0, 255).astype(np.uint8))


def add_border(image: Image.Image, rng: Random) -> Image.Image:
    """Add an instant print's border: a thin dark line, and a margin that is wider at the bottom."""
    margin = image.width // rng.randint(10, 25)
    outlined = ImageOps.expand(image, 2, "#333")
    return ImageOps.expand(outlined, (margin, margin, margin, 4 * margin), "#f4efe4")


def render_screenshot(image: Image.Image, rng: Random) -> Image.Image:
    """Render `image` as a social media post in a phone screenshot."""
    background, foreground = rng.choice([("white", "black"), ("#111", "#eee")])
    screen = Image.new("RGB", (540, 1100), background)
    post_image = ImageOps.contain(image, (540, 680))
    screen.paste(post_image, ((540 - post_image.width) // 2, 170))
    draw = ImageDraw.Draw(screen)
    font = ImageFont.load_default(24)
    draw.text((20, 12), f"9:{rng.randint(10, 59)}", foreground, font)
    draw.circle((50, 120), 28, "#d6477b")
    draw.text((95, 105), "someone_you_follow", foreground, font)
    footer = f"{rng.randint(2, 999)} likes\nWhat a day!"
    draw.text((20, 200 + post_image.height), footer, foreground, font)
    return screen


def smooth_region(image: Image.Image, rng: Random) -> Image.Image:
    """Apply a bilateral filter to a disc near the center, as skin smoothing does."""
    center = image.width * rng.uniform(0.3, 0.7), image.height * rng.uniform(0.3, 0.7)
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).circle(center, image.width / 10, 255)
    smoothed = Image.fromarray(cv2.bilateralFilter(np.asarray(image), 7, 20, 3))
    return Image.composite(smoothed, image, mask.filter(ImageFilter.GaussianBlur(3)))


def add_faint_watermark(image: Image.Image, rng: Random) -> Image.Image:
    """Blend in gray text with a black outline, at 4% opacity."""
    watermarked = image.copy()
    center = image.width * rng.uniform(0.4, 0.6), image.height * rng.uniform(0.2, 0.8)
    font = ImageFont.load_default(image.width // 8)
    draw = ImageDraw.Draw(watermarked)
    draw.text(center, "PROOF", "#ddd", font, CENTER_ANCHOR, stroke_width=1, stroke_fill="black")
    return Image.blend(image, watermarked, 0.04)


def raise_saturation(image: Image.Image, rng: Random) -> Image.Image:
    """Raise saturation by 5%. `ImageEnhance` would truncate, which also darkens the image."""
    matrix = 1.05 * np.eye(3) - 0.05 * REC_601_LUMA_WEIGHTS
    return image.convert("RGB", tuple(np.column_stack([matrix, np.zeros(3)]).ravel()))


COPY_RECIPES = {
    "recompress": VariantRecipe(keep_pixels, "jpg", range(30, 91)),
    "webp": VariantRecipe(keep_pixels, "webp", range(65, 91)),
    "shrink": VariantRecipe(make_random_resize(0.3, 0.6), "jpg", range(75, 91)),
    "messaged": VariantRecipe(make_random_resize(0.5, 0.9), "jpg", range(60, 81)),
    "upscaled": VariantRecipe(make_random_resize(1.4, 2.2), "jpg", range(85, 96)),
}
"""Re-encodings and resizes, which preserve the whole image."""

VISIBLE_EDITS: dict[str, RandomTransform] = {
    "title": add_title,
    "watermark": add_watermark,
    "meme": add_meme_text,
    "retouch": retouch_spot,
    "vintage": apply_vintage_filter,
    "warm": shift_white_balance,
    "gamma": adjust_gamma,
    "vivid": lambda image, rng: ImageEnhance.Color(image).enhance(rng.uniform(1.3, 1.8)),
    "blur": lambda image, rng: image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 3))),
    "sharpen": lambda image, rng: image.filter(ImageFilter.UnsharpMask(2, rng.randint(80, 200))),
    "noise": add_noise,
    "frame": add_border,
    "screenshot": render_screenshot,
    "stretch": stretch_vertically,
    "turn": lambda image, rng: image.transpose(rng.choice(list(Image.Transpose))),
    "monochrome": lambda image, rng: image.convert("L").convert("RGB"),
    "trim": lambda image, rng: crop_randomly(image, rng, 0.96, 0.99),
    "heavy_crop": lambda image, rng: crop_randomly(image, rng, 0.45, 0.6),
    "mirrored_crop": lambda image, rng: ImageOps.mirror(crop_randomly(image, rng, 0.7, 0.9)),
    "tilt": lambda image, rng: image.rotate(
        rng.uniform(8, 30), Image.Resampling.BICUBIC, expand=True
    ),
}
"""Edits that a viewer can see."""

SUBTLE_EDITS: dict[str, RandomTransform] = {
    "saturation +5%": raise_saturation,
    "contrast +3%": lambda image, rng: ImageEnhance.Contrast(image).enhance(1.03),
    "slight sharpening": lambda image, rng: image.filter(ImageFilter.UnsharpMask(1, 50, 0)),
    "local smoothing": smooth_region,
    "faint watermark": add_faint_watermark,
    "slight noise": lambda image, rng: add_noise(image, rng, 2, 2),
}
"""Edits that are smaller than the compression error of a low-quality JPEG."""


def render_text_page(seed: int, balance: int, font_size: int = 14) -> Image.Image:
    """Render a 1000×700 screenshot of text. Pages with one `seed` differ only in `balance`."""
    rng = Random(seed)
    color_schemes = [("white", "black"), ("#1e1e1e", "#ccc"), ("#f3f5f8", "#667")]
    background, foreground = rng.choice(color_schemes)
    page = Image.new("RGB", (1000, 700), background)
    draw = ImageDraw.Draw(page)
    font = ImageFont.load_default(font_size)
    draw.rectangle((0, 0, 1000, 50), tuple(rng.choices(range(256), k=3)))
    words = ["invoice", "total", "due", "account", "paid", "of", "the", "March", "reference", "to"]
    for top in range(70, 600, 2 * font_size):
        line = " ".join(rng.choices(words, k=rng.randint(2, 14)))
        draw.text((30, top), line, foreground, font)
    draw.text((rng.randint(30, 700), 640), f"Balance: {balance}", foreground, font)
    return page
