"""API models of search queries, hits and photo metadata."""

from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from nearshot.library.status import PhotoDetails
from nearshot.media.metadata import Metadata
from nearshot.retrieval.hits import Hit
from nearshot.web.routes.schemas.base import BoundedText, RecordId, RequestModel, ResponseModel


class ListingParameters(RequestModel):
    """The query string of `/recent`: filters and pagination."""

    root_directory_ids: list[BoundedText] = Field(
        default=[], alias="folder", max_length=100, description="Ids from `/api/settings`."
    )
    after: BoundedText | None = Field(default=None, alias="after", examples=["2024-06"])
    before: BoundedText | None = Field(default=None, alias="before", examples=["2025"])
    camera: BoundedText | None = Field(default=None, alias="camera")
    limit: int = Field(default=20, alias="limit", ge=1, le=500)
    offset: int = Field(default=0, alias="offset", ge=0, le=10**9)


class SearchParameters(ListingParameters):
    """The query string of `/search`."""

    text: BoundedText | None = Field(default=None, alias="q", examples=["a dog on a beach"])
    positive_photo_ids: list[RecordId] = Field(default=[], alias="like", max_length=16)
    negative_photo_ids: list[RecordId] = Field(default=[], alias="unlike", max_length=16)
    negative_texts: list[BoundedText] = Field(default=[], alias="not", max_length=16)
    sort_order: Literal["score", "date"] = Field(
        default="score", alias="sort", description="The order within this page."
    )
    # The limit is lower than for `/recent`, because a search ranks all `offset + limit` hits.
    offset: int = Field(default=0, alias="offset", ge=0, le=2000)


class HitResponse(ResponseModel, title="Hit"):
    """One photo in a list of results. The keys are those of `nearshot search --json`."""

    photo_id: int = Field(serialization_alias="id")
    path: Path = Field(serialization_alias="path")
    other_paths: list[Path] = Field(
        serialization_alias="also", description="Identical files and RAW companions."
    )
    score: float = Field(serialization_alias="score", description="Cosine similarity to the query.")
    is_match: bool | None = Field(
        serialization_alias="match",
        description="Whether the score reaches the match threshold. Null if none is calibrated.",
    )
    taken_at: datetime = Field(serialization_alias="taken")
    is_offline: bool = Field(serialization_alias="offline")
    width: int = Field(serialization_alias="width")
    height: int = Field(serialization_alias="height")
    is_marked_right: bool | None = Field(default=None, serialization_alias="mark")

    @classmethod
    def from_hit(cls, hit: Hit) -> Self:
        return cls(
            photo_id=hit.id,
            path=hit.path,
            other_paths=hit.also,
            score=hit.score,
            is_match=hit.match,
            taken_at=hit.taken,
            is_offline=hit.offline,
            width=hit.width,
            height=hit.height,
            is_marked_right=hit.mark,
        )


class HitPageResponse(ResponseModel, title="Hits"):
    """One page of results."""

    query_text: str | None = Field(serialization_alias="query")
    hits: list[HitResponse] = Field(serialization_alias="hits")
    notices: list[str] = Field(
        serialization_alias="notices",
        description="Warnings that the CLI would print, such as that the query was truncated.",
    )


class MetadataResponse(ResponseModel, title="Metadata"):
    """The format and the EXIF, XMP and IPTC values of a photo."""

    format: str = Field(serialization_alias="format")
    width: int = Field(serialization_alias="width")
    height: int = Field(serialization_alias="height")
    taken_at: datetime | None = Field(default=None, serialization_alias="taken")
    camera: str | None = Field(default=None, serialization_alias="camera")
    frame_count: int = Field(default=1, serialization_alias="frames")
    is_damaged: bool = Field(default=False, serialization_alias="damaged")
    rating: int | None = Field(
        default=None, serialization_alias="rating", description="1 to 5 stars, or -1 for rejected."
    )
    keywords: tuple[str, ...] = Field(default=(), serialization_alias="keywords")
    location: tuple[float, float] | None = Field(
        default=None, serialization_alias="place", description="Latitude and longitude in degrees."
    )
    metadata_field_count: int = Field(default=0, serialization_alias="fields")
    software: str | None = Field(default=None, serialization_alias="software")

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> Self:
        return cls(
            format=metadata.format,
            width=metadata.width,
            height=metadata.height,
            taken_at=metadata.taken,
            camera=metadata.camera,
            frame_count=metadata.frames,
            is_damaged=metadata.damaged,
            rating=metadata.rating,
            keywords=metadata.keywords,
            location=metadata.place,
            metadata_field_count=metadata.fields,
            software=metadata.software,
        )


class PhotoDetailsResponse(ResponseModel, title="PhotoDetails"):
    """A photo's files and metadata."""

    photo_id: int = Field(serialization_alias="id")
    paths: list[Path] = Field(serialization_alias="paths")
    is_offline: bool = Field(serialization_alias="offline")
    size_bytes: int = Field(serialization_alias="size")
    taken_at: datetime = Field(serialization_alias="taken")
    metadata: MetadataResponse = Field(serialization_alias="metadata")

    @classmethod
    def from_details(cls, details: PhotoDetails) -> Self:
        return cls(
            photo_id=details.id,
            paths=details.paths,
            is_offline=details.offline,
            size_bytes=details.size,
            taken_at=details.taken,
            metadata=MetadataResponse.from_metadata(details.metadata),
        )
