"""SimCLR's image augmentations (Chen et al. 2020, appendix A), batched on the images' device.

Cropping, resizing, flipping and blurring are linear and separable, so together they are two
matrices per image: `view = vertical @ image @ horizontalᵀ`. The color changes are one 3×3 matrix
and an offset. A batch of views therefore costs three batched matrix products. The blur kernel is a
triangle with the variance of SimCLR's Gaussian.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
MAX_ASPECT_RATIO = 4 / 3
MAX_RELATIVE_BLUR_SIGMA = 2 / 224  # SimCLR's largest σ, as a fraction of the view's side.


@dataclass(frozen=True)
class Augmentation:
    """Random resized crop, flip, blur, color jitter and grayscale. The default is the identity.

    Attributes:
        output_scale: The view's side lengths, as a fraction of the image's.
        crop_area_range: The minimum and maximum fraction of the image's area in a crop.
        flip_probability: The probability of a horizontal flip.
        blur_probability: The probability of a blur.
        grayscale_probability: The probability of a conversion to grayscale.
        color_jitter: The maximum relative change of brightness, contrast and saturation.
        hue_jitter: The maximum hue rotation, as a fraction of a full turn.
    """

    output_scale: float = 1.0
    crop_area_range: tuple[float, float] = (1.0, 1.0)
    flip_probability: float = 0.0
    blur_probability: float = 0.0
    grayscale_probability: float = 0.0
    color_jitter: float = 0.0
    hue_jitter: float = 0.0

    def __call__(self, images: Tensor) -> Tensor:
        """Return one random view of each of the `(N, 3, H, W)` `images`. Values are in [0, 1]."""
        with torch.device(images.device):
            views = self._transform_geometry(images)
            return self._transform_color(views).clamp_(0, 1)

    def _transform_geometry(self, images: Tensor) -> Tensor:
        image_count, _, height, width = images.shape
        crop_scale = _sample_uniform(image_count, *self.crop_area_range).sqrt()
        # The stretched side of the crop must still fit inside the image.
        max_stretch = (1 / crop_scale).clamp(max=math.sqrt(MAX_ASPECT_RATIO))
        stretch = max_stretch ** _sample_uniform(image_count, -1, 1)
        blur_sigma = _sample_uniform(image_count, 0, MAX_RELATIVE_BLUR_SIGMA)
        blur_sigma = blur_sigma * _sample_bernoulli(image_count, self.blur_probability)

        view_height = round(self.output_scale * height)
        view_width = round(self.output_scale * width)
        vertical = _sample_crop_weights(height, view_height, crop_scale / stretch, blur_sigma)
        horizontal = _sample_crop_weights(width, view_width, crop_scale * stretch, blur_sigma)
        is_flipped = _sample_bernoulli(image_count, self.flip_probability)
        horizontal = torch.where(is_flipped, horizontal.flip(1), horizontal)
        return vertical[:, None] @ images @ horizontal[:, None].mT

    def _transform_color(self, views: Tensor) -> Tensor:
        view_count = len(views)
        jitter_range = 1 - self.color_jitter, 1 + self.color_jitter
        brightness = _sample_uniform(view_count, *jitter_range)
        contrast = _sample_uniform(view_count, *jitter_range)
        saturation = _sample_uniform(view_count, *jitter_range)
        is_grayscale = _sample_bernoulli(view_count, self.grayscale_probability)
        saturation.masked_fill_(is_grayscale, 0)
        hue_angle = _sample_uniform(view_count, -self.hue_jitter, self.hue_jitter) * 2 * math.pi

        # A color is luma plus chroma. Saturation scales the chroma, and hue rotates it about gray.
        to_luma = torch.tensor(LUMA_WEIGHTS).expand(3, 3)
        to_chroma = torch.eye(3) - to_luma
        quarter_turn = torch.tensor([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
        hue_rotation = hue_angle.cos() * torch.eye(3) + hue_angle.sin() * quarter_turn
        to_rotated_chroma = to_chroma @ hue_rotation
        matrix = brightness * contrast * (to_luma + saturation * to_rotated_chroma)  # (N, 3, 3)

        colors = views.flatten(2)  # (N, 3, H·W)
        mean_luma = to_luma @ colors.mean(dim=2, keepdim=True)
        offset = brightness * (1 - contrast) * mean_luma
        return torch.baddbmm(offset, matrix, colors).view_as(views)


def _sample_crop_weights(
    input_size: int, output_size: int, crop_fraction: Tensor, blur_sigma: Tensor
) -> Tensor:
    """Return `(N, output_size, input_size)` weights that resize a random crop of one axis.

    `crop_fraction` is relative to `input_size` and `blur_sigma` to `output_size`, both `(N, 1, 1)`.
    """
    stride = crop_fraction * input_size / output_size
    crop_start = _sample_uniform(len(crop_fraction), 0, 1) * (1 - crop_fraction) * input_size
    centers = crop_start + stride * (torch.arange(output_size)[:, None] + 0.5)
    # A triangle kernel is bilinear interpolation. It is widened to prevent aliasing, and further to
    # blur: a triangle of radius r has variance r²/6, and variances add.
    radius = (
        stride.clamp(min=1).square() + 6 * (blur_sigma * output_size * stride).square()
    ).sqrt()
    weights = (radius - (torch.arange(input_size) + 0.5 - centers).abs_()).clamp_(min=0)
    return weights / weights.sum(dim=2, keepdim=True)


def _sample_uniform(count: int, low: float, high: float) -> Tensor:
    return torch.empty(count, 1, 1).uniform_(low, high)


def _sample_bernoulli(count: int, probability: float) -> Tensor:
    return torch.rand(count, 1, 1) < probability
