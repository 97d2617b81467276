"""The metadata that the catalog stores for each photo."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Metadata:
    """A photo's properties other than its pixels. `Library.photo` exposes these fields.

    Attributes:
        format: JPEG, PNG, WEBP, GIF, TIFF, BMP, HEIC, AVIF, JXL or RAW, detected from the content.
        width: The width of the upright, full-resolution image, whatever scale was decoded.
        height: Its height.
        taken: The capture time on the camera's clock, without a time zone. Its microseconds
            distinguish the frames of a burst.
        camera: The make and model.
        frames: The number of frames or pages, not counting previews, depth maps and gain maps.
        damaged: Whether the file is truncated or corrupt, so that it was only partly decoded.
        rating: 1 to 5 stars, or -1 for rejected.
        keywords: The XMP, IPTC and Windows keywords.
        place: The latitude and longitude, in degrees north and east.
        fields: The number of EXIF, XMP and IPTC fields in the file.
        software: The program or firmware that wrote the file.
    """

    format: str
    width: int
    height: int
    taken: datetime | None = None
    camera: str | None = None
    frames: int = 1
    damaged: bool = False
    rating: int | None = None
    keywords: tuple[str, ...] = ()
    place: tuple[float, float] | None = None
    fields: int = 0
    software: str | None = None
