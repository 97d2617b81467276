"""Each augmentation in isolation, against its definition."""

import pytest
import torch
import torch.nn.functional as F

from nearshot.trainer.augmentation import LUMA_WEIGHTS, Augmentation


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.rand(64, 3, 24, 32) / 2 + 0.2


def compute_luma(images):
    return torch.einsum("c,nchw->nhw", torch.tensor(LUMA_WEIGHTS), images)


def find_equal_images(images_a, images_b):
    return (images_a - images_b).abs().amax((1, 2, 3)) < 1e-5


def test_default_augmentation_is_identity(images):
    torch.testing.assert_close(Augmentation()(images), images)


def test_resize_matches_torch_interpolate(images):
    expected = F.interpolate(images, (12, 16), mode="bilinear", antialias=True)
    torch.testing.assert_close(Augmentation(output_scale=0.5)(images), expected)


def test_flip_mirrors_about_half_of_views(images):
    views = Augmentation(flip_probability=0.5)(images)
    is_flipped = find_equal_images(views, images.flip(3))
    is_unchanged = find_equal_images(views, images)
    assert (is_flipped ^ is_unchanged).all()
    assert 20 < is_flipped.sum() < 44


def test_crops_span_area_aspect_ratio_and_position_ranges():
    torch.manual_seed(0)
    # Channels 0 and 1 of each pixel hold its y and x coordinates.
    ramp = (torch.arange(100) + 0.5) / 100
    coordinates = torch.stack([*torch.meshgrid(ramp, ramp, indexing="ij"), torch.zeros(100, 100)])
    views = Augmentation(crop_area_range=(0.2, 0.5))(coordinates.expand(200, -1, -1, -1))
    crop_sizes = 2 * (views[:, :, 75, 75] - views[:, :, 25, 25])
    height, width = crop_sizes[:, 0], crop_sizes[:, 1]
    assert (height * width).aminmax() == pytest.approx((0.2, 0.5), abs=0.01)
    assert (height / width).aminmax() == pytest.approx((3 / 4, 4 / 3), abs=0.03)
    assert views[:, :2].aminmax() == pytest.approx((0, 1), abs=0.01)


def test_grayscale_sets_every_channel_to_luma(images):
    expected = compute_luma(images)[:, None].expand_as(images)
    torch.testing.assert_close(Augmentation(grayscale_probability=1)(images), expected)


def test_hue_jitter_changes_color_and_preserves_luma(images):
    views = Augmentation(hue_jitter=0.05)(images)
    torch.testing.assert_close(compute_luma(views), compute_luma(images))
    assert (views - images).abs().mean() > 0.01


def test_color_jitter_scales_brightness_within_range(images):
    views = Augmentation(color_jitter=0.2)(images)
    brightness_ratios = compute_luma(views).mean((1, 2)) / compute_luma(images).mean((1, 2))
    assert brightness_ratios.aminmax() == pytest.approx((0.8, 1.2), abs=0.03)


def test_blur_variance_spans_range_of_simclr_gaussian():
    torch.manual_seed(0)
    impulses = torch.zeros(40, 3, 8, 224)
    impulses[..., 100] = 1
    kernels = Augmentation(blur_probability=1)(impulses)[:, 0, 0]
    variances = (kernels * (torch.arange(224) - 100).square()).sum(dim=1)
    assert variances.aminmax() == pytest.approx((0, 4), abs=0.4)
