"""Routes for settings, library status, indexing, and monitoring background jobs."""

from operator import methodcaller
from typing import Annotated

from fastapi import APIRouter, Depends, Path

from nearshot.errors import UsageError
from nearshot.web.dependencies import MAX_UPLOAD_BYTES, ContextDependency, require_write_access
from nearshot.web.jobs import JobKind
from nearshot.web.routes.schemas.jobs import JobResponse
from nearshot.web.routes.schemas.library import (
    IndexReportResponse,
    IndexRequest,
    SettingsResponse,
    StatusResponse,
)

router = APIRouter(tags=["Library"])

_WRITE_ACCESS = [Depends(require_write_access)]


@router.get("/settings", operation_id="settings")
def get_settings(context: ContextDependency) -> SettingsResponse:
    """Return the server's settings, and the ids that the `folder` filter accepts."""
    return SettingsResponse(
        read_only=context.read_only,
        max_upload_bytes=MAX_UPLOAD_BYTES,
        root_directories_by_id=context.get_root_directories_by_id(),
        suggested_directory=context.suggested_directory,
    )


@router.get("/status", operation_id="status")
def get_status(context: ContextDependency) -> StatusResponse:
    """Return what `nearshot status --json` prints."""
    return StatusResponse.from_status(context.library.status())


@router.post("/index", operation_id="index", status_code=202, dependencies=_WRITE_ACCESS)
def start_indexing(context: ContextDependency, body: IndexRequest) -> JobResponse:
    """Start a job that refreshes all root directories, or indexes the suggested directory."""
    directories = []
    if body.add_suggested_directory:
        if context.suggested_directory is None:
            raise UsageError(
                "suggested=true, but the server suggests no directory. "
                "Add one with `nearshot index DIR`."
            )
        directories.append(context.suggested_directory)
    job = context.job_manager.start_job("index", methodcaller("index", *directories))
    return JobResponse.from_job(job)


@router.get("/index", operation_id="index_report", dependencies=_WRITE_ACCESS)
def get_index_report(context: ContextDependency) -> IndexReportResponse:
    """Return the report of the last successful indexing job."""
    return IndexReportResponse.from_report(context.job_manager.get_result("index").value)


@router.get("/jobs", operation_id="jobs")
async def list_jobs(context: ContextDependency) -> list[JobResponse]:
    """List the latest job of each kind."""
    return [JobResponse.from_job(job) for job in context.job_manager.list_jobs()]


@router.delete("/jobs/{kind}", operation_id="stop", status_code=204, dependencies=_WRITE_ACCESS)
def stop_job(context: ContextDependency, job_kind: Annotated[JobKind, Path(alias="kind")]) -> None:
    """Interrupt a running job. The work that it has completed is preserved."""
    context.job_manager.stop_job(job_kind)
