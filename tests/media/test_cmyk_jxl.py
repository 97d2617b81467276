"""The JPEG XL binding drops the black channel, so a CMYK file is rejected."""

import pillow_jxl
import pytest

from nearshot.media.formats import UnreadableImageError
from tests.media.samples import (
    convert_color_space,
    decode_bytes,
    encode_image,
    make_gradient,
)


def test_cmyk_jxl_is_rejected_with_a_reason(monkeypatch):
    data = encode_image(make_gradient(), "JXL")
    _, cmyk_profile, _ = convert_color_space(make_gradient(), "cmyk")
    # The binding cannot encode CMYK. For such a file it returns C, M and Y with the CMYK profile.
    is_jpeg, info, pixels, _, boxes = pillow_jxl.Decoder()(data)
    result = is_jpeg, info, pixels, cmyk_profile, boxes
    monkeypatch.setattr(pillow_jxl, "Decoder", lambda **_: lambda _: result)
    with pytest.raises(UnreadableImageError, match="in CMYK"):
        decode_bytes(data)
