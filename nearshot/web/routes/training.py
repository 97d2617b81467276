"""Routes for relevance marks, training on them, and switching models."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from nearshot.errors import NotFound
from nearshot.library.api import Library
from nearshot.trainer.result import Verdict
from nearshot.web.dependencies import ContextDependency
from nearshot.web.routes.schemas.base import BoundedText, RecordId
from nearshot.web.routes.schemas.jobs import JobResponse
from nearshot.web.routes.schemas.training import (
    MarkRequest,
    MarkResponse,
    TrainingResultResponse,
    UseModelRequest,
)

router = APIRouter(tags=["Training"])


@router.get("/marks", operation_id="marks")
def list_marks(context: ContextDependency) -> list[MarkResponse]:
    """List the marks of all query texts."""
    return [MarkResponse.from_mark(mark) for mark in context.library.marks()]


@router.put("/marks", operation_id="mark", status_code=204)
def put_mark(context: ContextDependency, body: MarkRequest) -> None:
    """Mark a photo as a right or wrong hit for a text. Searches for that text change at once."""
    if body.is_right:
        context.library.mark(body.text, right=[body.photo_id])
    else:
        context.library.mark(body.text, wrong=[body.photo_id])


@router.delete("/marks", operation_id="unmark", status_code=204)
def delete_marks(
    context: ContextDependency,
    text: Annotated[BoundedText, Query(alias="text")],
    photo_id: Annotated[RecordId | None, Query(alias="photo")] = None,
) -> None:
    """Delete the mark of `text` on `photo`, or without `photo`, all marks of `text`."""
    context.library.unmark(text, None if photo_id is None else [photo_id])


@router.post("/training", operation_id="train", status_code=202)
def start_training(context: ContextDependency) -> JobResponse:
    """Start a job that trains on the marks, and activates the new model if it validates better."""
    return JobResponse.from_job(context.job_manager.start_job("train", Library.train))


@router.get("/training", operation_id="verdict")
def get_training_result(context: ContextDependency) -> TrainingResultResponse:
    """Return the result of the last successful training job."""
    return TrainingResultResponse.from_result(context.job_manager.get_result("train").value)


@router.get("/training/report", operation_id="report", response_class=Response)
def download_training_report(context: ContextDependency) -> Response:
    """Return the HTML report of the last successful training job, as an attachment."""
    result: Verdict = context.job_manager.get_result("train").value
    headers = {"Content-Disposition": 'attachment; filename="training.html"'}
    return Response(result.report.read_bytes(), headers=headers, media_type="text/html")


@router.post("/models/rollback", operation_id="rollback", status_code=202)
def start_model_rollback(context: ContextDependency) -> JobResponse:
    """Start a job that reactivates the previously active models."""
    return JobResponse.from_job(context.job_manager.start_job("switch", Library.rollback))


@router.post("/models/use", operation_id="use", status_code=202)
def start_model_switch(context: ContextDependency, body: UseModelRequest) -> JobResponse:
    """Start a job that activates a registered model. Paths and hub names are rejected."""
    registered_names = {model.name for model in context.library.list_models()}
    if body.model_name not in registered_names:
        raise NotFound(f"No registered model is named {body.model_name!r}. /api/status lists them.")
    switch_model = partial(Library.use_model, name=body.model_name)
    return JobResponse.from_job(context.job_manager.start_job("switch", switch_model))
