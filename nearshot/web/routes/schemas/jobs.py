"""API models of background jobs."""

from typing import Self

from pydantic import Field

from nearshot.web.jobs import BackgroundJob, JobKind, JobStage, JobState
from nearshot.web.routes.schemas.base import ResponseModel


class JobStageResponse(ResponseModel, title="Stage"):
    """The progress of a job's current stage."""

    title: str = Field(serialization_alias="title")
    total_count: int | None = Field(serialization_alias="total", description="Null if unknown.")
    unit: str = Field(serialization_alias="unit")
    completed_count: int = Field(default=0, serialization_alias="done")

    @classmethod
    def from_stage(cls, stage: JobStage) -> Self:
        return cls(
            title=stage.title,
            total_count=stage.total_count,
            unit=stage.unit,
            completed_count=stage.completed_count,
        )


class JobResponse(ResponseModel, title="Job"):
    """The status of a background job."""

    job_id: int = Field(serialization_alias="id")
    kind: JobKind = Field(serialization_alias="kind")
    state: JobState = Field(default="running", serialization_alias="state")
    current_stage: JobStageResponse | None = Field(default=None, serialization_alias="stage")
    notices: list[str] = Field(
        default_factory=list,
        serialization_alias="notices",
        description="The messages that the job has logged.",
    )
    error_message: str | None = Field(default=None, serialization_alias="error")

    @classmethod
    def from_job(cls, job: BackgroundJob) -> Self:
        # The monitor thread assigns `state` last, so a final state implies final values below.
        state = job.state
        stage = job.current_stage
        return cls(
            job_id=job.id,
            kind=job.kind,
            state=state,
            current_stage=None if stage is None else JobStageResponse.from_stage(stage),
            notices=job.notices,
            error_message=job.error_message,
        )
