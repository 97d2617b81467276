"""Routes for finding duplicates, marking pairs, and removal in two steps: plan, then confirm."""

import secrets
from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query

from nearshot.duplicates.types import Group
from nearshot.library.api import Library
from nearshot.web.dependencies import ContextDependency
from nearshot.web.routes.schemas.base import RecordId
from nearshot.web.routes.schemas.duplicates import (
    ConfirmRemovalRequest,
    FindDuplicatesRequest,
    GroupPageResponse,
    GroupResponse,
    PairMarkRequest,
    PlanRemovalRequest,
    RemovalOutcomeResponse,
    RemovalPlanResponse,
    SkippedFileResponse,
)
from nearshot.web.routes.schemas.jobs import JobResponse

router = APIRouter(tags=["Duplicates"])


@router.post("/duplicates", operation_id="find", status_code=202)
def start_duplicate_search(context: ContextDependency, body: FindDuplicatesRequest) -> JobResponse:
    """Start a job that finds the duplicate groups of the whole library."""
    find_duplicates = partial(Library.duplicates, similar=body.include_similar)
    return JobResponse.from_job(context.job_manager.start_job("duplicates", find_duplicates))


@router.get("/duplicates", operation_id="groups")
def list_duplicate_groups(
    context: ContextDependency,
    offset: Annotated[int, Query(alias="offset", ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(alias="limit", ge=1, le=100)] = 20,
) -> GroupPageResponse:
    """Return one page of the groups that the last successful duplicates job found."""
    job_result = context.job_manager.get_result("duplicates")
    all_groups: list[Group] = job_result.value
    page_groups = all_groups[offset : offset + limit]
    bulk_plan = context.library.plan_removal(page_groups)
    return GroupPageResponse(
        job_id=job_result.job_id,
        total_group_count=len(all_groups),
        freeable_bytes=sum(group.freeable for group in all_groups),
        groups=[GroupResponse.from_group(group) for group in page_groups],
        removable_file_ids=[removal.file.file_id for removal in bulk_plan.removals],
        skipped_files=[SkippedFileResponse.from_skipped_file(file) for file in bulk_plan.held],
    )


@router.put("/pairs/{a}/{b}", operation_id="mark_pair", status_code=204)
def put_pair_mark(
    context: ContextDependency,
    photo_id_a: Annotated[RecordId, Path(alias="a")],
    photo_id_b: Annotated[RecordId, Path(alias="b")],
    body: PairMarkRequest,
) -> None:
    """Mark two photos as duplicates or as not duplicates."""
    context.library.mark_pair(photo_id_a, photo_id_b, body.is_duplicate)


@router.delete("/pairs/{a}/{b}", operation_id="unmark_pair", status_code=204)
def delete_pair_mark(
    context: ContextDependency,
    photo_id_a: Annotated[RecordId, Path(alias="a")],
    photo_id_b: Annotated[RecordId, Path(alias="b")],
) -> None:
    """Delete the mark on two photos, if there is one."""
    context.library.unmark_pair(photo_id_a, photo_id_b)


@router.post("/trash/plan", operation_id="plan")
def create_removal_plan(
    context: ContextDependency, body: PlanRemovalRequest
) -> RemovalPlanResponse:
    """Plan which files to trash, without moving any. The plan replaces any earlier one."""
    job_result = context.job_manager.get_result("duplicates")
    if body.job_id != job_result.job_id:
        raise HTTPException(
            409,
            f"The groups of job {body.job_id} are outdated: the latest is job {job_result.job_id}. "
            "Reload the groups.",
        )
    plan = context.library.plan_removal(job_result.value, chosen=body.selected_file_ids)
    excluded_ids = set(body.excluded_file_ids)
    removals = [removal for removal in plan.removals if removal.file.file_id not in excluded_ids]
    plan = replace(plan, removals=tuple(removals))

    plan_id = secrets.token_hex(8)
    context.pending_plans.clear()
    context.pending_plans[plan_id] = plan
    return RemovalPlanResponse.from_plan(plan, plan_id)


@router.post("/trash", operation_id="trash", status_code=202)
def start_removal(context: ContextDependency, body: ConfirmRemovalRequest) -> JobResponse:
    """Start a job that verifies each file of a plan again, and moves it to the system trash."""
    plan = context.pending_plans.pop(body.plan_id, None)
    if plan is None:
        raise HTTPException(
            409, f"Plan {body.plan_id!r} was already executed or replaced. Create a new plan."
        )
    execute_plan = partial(Library.remove, plan=plan)
    return JobResponse.from_job(context.job_manager.start_job("trash", execute_plan))


@router.get("/trash", operation_id="outcome")
def get_removal_outcome(context: ContextDependency) -> RemovalOutcomeResponse:
    """Return the result of the last successful trash job."""
    return RemovalOutcomeResponse.from_outcome(context.job_manager.get_result("trash").value)
