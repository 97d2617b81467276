"""One decoder for each family of image formats.

A decoder takes the cheapest path to an image whose shorter side has at least `min_short_side`
pixels, and may return a larger one. `min_short_side=None` requests the full size. Orientation and
color conversion are left to `reader`, which applies them after downscaling.
"""
