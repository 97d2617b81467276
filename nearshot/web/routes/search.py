"""Read-only routes: search, recent photos, metadata and images."""

from base64 import b64encode
from dataclasses import asdict
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, File, Path, Query, Response

from nearshot.errors import NotFound
from nearshot.retrieval.filters import SearchFilter
from nearshot.retrieval.hits import Hit, sort_hits_by_date
from nearshot.web.dependencies import MAX_UPLOAD_BYTES, ContextDependency, ServerContext
from nearshot.web.routes.schemas.base import RecordId
from nearshot.web.routes.schemas.search import (
    HitPageResponse,
    HitResponse,
    ListingParameters,
    PhotoDetailsResponse,
    SearchParameters,
)

router = APIRouter(tags=["Search"])

PhotoIdParameter = Annotated[RecordId, Path(alias="photo")]


class JpegResponse(Response):
    """A response whose body is an encoded JPEG."""

    media_type = "image/jpeg"


@router.get("/search", operation_id="search")
def search_photos(
    context: ContextDependency, parameters: Annotated[SearchParameters, Query()]
) -> HitPageResponse:
    """Rank photos by their similarity to a text, to photos of the library, or to both."""
    return _run_search(context, parameters, [])


@router.post("/search", operation_id="search_by_upload", max_body_size=MAX_UPLOAD_BYTES)
async def search_by_upload(
    context: ContextDependency,
    parameters: Annotated[SearchParameters, Query()],
    uploaded_file: Annotated[bytes, File(alias="photo")],
) -> HitPageResponse:
    """Search with an uploaded image as an additional query photo. The upload is not stored."""
    return await to_thread.run_sync(
        _run_search, context, parameters, [uploaded_file], limiter=context.decode_limiter
    )


@router.get("/recent", operation_id="recent")
def list_recent_photos(
    context: ContextDependency, parameters: Annotated[ListingParameters, Query()]
) -> HitPageResponse:
    """List photos by capture time, newest first."""
    search_filter = _build_search_filter(context, parameters)
    hits = context.library.recent(
        limit=parameters.limit, offset=parameters.offset, **asdict(search_filter)
    )
    return _build_hit_page(hits, query_text=None, notices=[])


@router.get("/cameras", operation_id="cameras")
def list_cameras(context: ContextDependency) -> list[str]:
    """List the distinct camera names, for the `camera` filter."""
    return context.library.cameras()


@router.get("/photos/{photo}", operation_id="details")
def get_photo_details(
    context: ContextDependency, photo_id: PhotoIdParameter
) -> PhotoDetailsResponse:
    """Return a photo's paths and metadata."""
    return PhotoDetailsResponse.from_details(context.library.photo(photo_id))


@router.get("/photos/{photo}/thumbnail", operation_id="thumbnail", response_class=JpegResponse)
def get_thumbnail(context: ContextDependency, photo_id: PhotoIdParameter) -> JpegResponse:
    """Return a photo's thumbnail, which is available even while its files are offline."""
    return JpegResponse(context.library.thumbnail(photo_id))


@router.get("/thumbnails", operation_id="thumbnails")
def get_thumbnails(
    context: ContextDependency,
    photo_ids: Annotated[list[RecordId], Query(alias="photo", max_length=100)],
) -> dict[str, str]:
    """Return thumbnails as data URLs, by photo id. Photos without a thumbnail are omitted."""
    data_urls_by_id = {}
    for photo_id in photo_ids:
        try:
            jpeg = context.library.thumbnail(photo_id)
        except NotFound:
            continue
        data_urls_by_id[str(photo_id)] = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
    return data_urls_by_id


@router.get("/photos/{photo}/picture", operation_id="picture", response_class=JpegResponse)
async def render_photo(
    context: ContextDependency,
    photo_id: PhotoIdParameter,
    max_side: Annotated[int, Query(alias="side", ge=1, le=4096)] = 2048,
) -> JpegResponse:
    """Convert a photo of any format to a JPEG without metadata, at most `side` pixels a side."""
    jpeg = await to_thread.run_sync(
        context.library.picture, photo_id, max_side, limiter=context.decode_limiter
    )
    return JpegResponse(jpeg)


def _run_search(
    context: ServerContext, parameters: SearchParameters, uploaded_files: list[bytes]
) -> HitPageResponse:
    """Rank the top `offset + limit` photos, and return the last `limit` of them."""
    search_filter = _build_search_filter(context, parameters)
    with context.notice_filter.capture_notices() as notices:
        top_hits = context.library.search(
            parameters.text,
            like=[*parameters.positive_photo_ids, *uploaded_files],
            avoid=parameters.negative_texts,
            unlike=parameters.negative_photo_ids,
            refresh=False,
            limit=parameters.offset + parameters.limit,
            **asdict(search_filter),
        )
    page_hits = top_hits[parameters.offset :]
    if parameters.sort_order == "date":
        page_hits = sort_hits_by_date(page_hits)
    return _build_hit_page(page_hits, parameters.text, notices)


def _build_search_filter(context: ServerContext, parameters: ListingParameters) -> SearchFilter:
    """Return the filter of a request. Raises NotFound if a root directory id is unknown."""
    root_directories = []
    if parameters.root_directory_ids:  # Most requests have none, and skip the catalog query.
        directories_by_id = context.get_root_directories_by_id()
        for directory_id in parameters.root_directory_ids:
            if directory_id not in directories_by_id:
                raise NotFound(f"Unknown folder id {directory_id!r}. /api/settings lists the ids.")
            root_directories.append(directories_by_id[directory_id])
    return SearchFilter(
        folders=root_directories,
        after=parameters.after,
        before=parameters.before,
        camera=parameters.camera,
    )


def _build_hit_page(hits: list[Hit], query_text: str | None, notices: list[str]) -> HitPageResponse:
    hit_responses = [HitResponse.from_hit(hit) for hit in hits]
    return HitPageResponse(query_text=query_text, hits=hit_responses, notices=notices)
