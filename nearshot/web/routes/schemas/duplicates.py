"""API models of duplicate groups, pair marks and removal plans."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, RootModel

from nearshot.duplicates.removal.results import (
    DirectoryTotal,
    MovedFile,
    Outcome,
    Plan,
    SkippedFile,
)
from nearshot.duplicates.types import Group, Member
from nearshot.web.routes.schemas.base import BoundedText, RecordId, RequestModel, ResponseModel


class FindDuplicatesRequest(RequestModel, title="Looking"):
    """The options of a duplicates job."""

    include_similar: bool = Field(
        default=False, alias="similar", description="Also group other shots of the same scene."
    )


class PairMarkRequest(RequestModel, title="Sameness"):
    """Whether two photos are duplicates."""

    is_duplicate: bool = Field(alias="same")


class PlanRemovalRequest(RequestModel, title="Choice"):
    """The files to include in a removal plan."""

    job_id: RecordId = Field(
        alias="job", description="The job that found the groups. File ids are valid only for it."
    )
    selected_file_ids: list[RecordId] | None = Field(
        default=None, alias="files", description="By default, all files that bulk removal covers."
    )
    excluded_file_ids: list[RecordId] = Field(
        default=[], alias="keep", description="Files to leave out of the plan, even if selected."
    )


class ConfirmRemovalRequest(RequestModel, title="Confirmation"):
    """The plan to execute."""

    plan_id: BoundedText = Field(alias="plan")


class DuplicateKindResponse(
    RootModel[Literal["identical", "copy", "edit", "similar"]], title="Kind"
):
    """How one file duplicates another, from the closest relation to the loosest."""


class GroupMemberResponse(ResponseModel, title="Member"):
    """One file of a duplicate group. `kind` and `of` are null for the keeper."""

    file_id: int = Field(serialization_alias="file_id")
    photo_id: int = Field(serialization_alias="photo_id")
    path: Path = Field(serialization_alias="path")
    size_bytes: int = Field(serialization_alias="size")
    width: int = Field(serialization_alias="width")
    height: int = Field(serialization_alias="height")
    is_offline: bool = Field(serialization_alias="offline")
    kind: DuplicateKindResponse | None = Field(default=None, serialization_alias="kind")
    reference_path: Path | None = Field(
        default=None, serialization_alias="of", description="The member it was verified against."
    )
    has_more_content: bool = Field(
        default=False,
        serialization_alias="richer",
        description="Whether it contains more of the image than that member.",
    )

    @classmethod
    def from_member(cls, member: Member) -> Self:
        kind = None
        if member.kind is not None:
            kind = DuplicateKindResponse.model_validate(member.kind.value)
        return cls(
            file_id=member.file_id,
            photo_id=member.photo_id,
            path=member.path,
            size_bytes=member.size,
            width=member.width,
            height=member.height,
            is_offline=member.offline,
            kind=kind,
            reference_path=member.of,
            has_more_content=member.richer,
        )


class GroupResponse(ResponseModel, title="Group"):
    """The file to keep, and its duplicates."""

    keeper: GroupMemberResponse = Field(serialization_alias="keep")
    keeper_reason: str = Field(serialization_alias="reason")
    other_members: tuple[GroupMemberResponse, ...] = Field(serialization_alias="others")
    freeable_bytes: int = Field(default=0, serialization_alias="freeable")

    @classmethod
    def from_group(cls, group: Group) -> Self:
        return cls(
            keeper=GroupMemberResponse.from_member(group.keep),
            keeper_reason=group.reason,
            other_members=tuple(map(GroupMemberResponse.from_member, group.others)),
            freeable_bytes=group.freeable,
        )


class SkippedFileResponse(ResponseModel, title="Held"):
    """A duplicate that is not removed, and the reason."""

    file: GroupMemberResponse = Field(serialization_alias="file")
    reason: str = Field(serialization_alias="reason")

    @classmethod
    def from_skipped_file(cls, skipped: SkippedFile) -> Self:
        return cls(file=GroupMemberResponse.from_member(skipped.file), reason=skipped.reason)


class GroupPageResponse(ResponseModel, title="Groups"):
    """One page of the groups that a duplicates job found."""

    job_id: int = Field(serialization_alias="job")
    total_group_count: int = Field(serialization_alias="total")
    freeable_bytes: int = Field(
        serialization_alias="freeable", description="What bulk removal would free, over all pages."
    )
    groups: list[GroupResponse] = Field(serialization_alias="groups")
    removable_file_ids: list[int] = Field(
        serialization_alias="spare", description="The files of this page that bulk removal covers."
    )
    skipped_files: list[SkippedFileResponse] = Field(
        serialization_alias="held", description="The copies of this page that bulk removal skips."
    )


class DirectoryTotalResponse(ResponseModel, title="FolderTotal"):
    """What a plan would remove from one directory."""

    directory: Path = Field(serialization_alias="folder")
    file_count: int = Field(serialization_alias="files")
    size_bytes: int = Field(serialization_alias="size")

    @classmethod
    def from_total(cls, total: DirectoryTotal) -> Self:
        return cls(directory=total.folder, file_count=total.files, size_bytes=total.size)


class RemovalPlanResponse(ResponseModel, title="Proposal"):
    """The summary of a removal plan that awaits confirmation."""

    plan_id: str = Field(serialization_alias="plan")
    file_count: int = Field(serialization_alias="files")
    size_bytes: int = Field(serialization_alias="size")
    directory_totals: list[DirectoryTotalResponse] = Field(serialization_alias="folders")
    skipped_files: list[SkippedFileResponse] = Field(serialization_alias="held")

    @classmethod
    def from_plan(cls, plan: Plan, plan_id: str) -> Self:
        return cls(
            plan_id=plan_id,
            file_count=len(plan.removals),
            size_bytes=plan.size,
            directory_totals=list(map(DirectoryTotalResponse.from_total, plan.by_folder())),
            skipped_files=list(map(SkippedFileResponse.from_skipped_file, plan.held)),
        )


class MovedFileResponse(ResponseModel, title="Moved"):
    """A file that a removal moved."""

    original_path: Path = Field(serialization_alias="path")
    destination_path: Path | None = Field(
        serialization_alias="to", description="Null for the system trash."
    )
    size_bytes: int = Field(serialization_alias="size")
    sidecar_paths: tuple[Path, ...] = Field(default=(), serialization_alias="sidecars")

    @classmethod
    def from_moved_file(cls, moved_file: MovedFile) -> Self:
        return cls(
            original_path=moved_file.path,
            destination_path=moved_file.to,
            size_bytes=moved_file.size,
            sidecar_paths=moved_file.sidecars,
        )


class RemovalOutcomeResponse(ResponseModel, title="Outcome"):
    """The result of executing a removal plan."""

    moved_files: tuple[MovedFileResponse, ...] = Field(serialization_alias="moved")
    skipped_files: tuple[SkippedFileResponse, ...] = Field(serialization_alias="held")
    log_path: Path = Field(serialization_alias="log")
    run_id: str | None = Field(
        default=None,
        serialization_alias="run_id",
        description="The argument of `nearshot restore`. Null if no file was moved.",
    )

    @classmethod
    def from_outcome(cls, outcome: Outcome) -> Self:
        return cls(
            moved_files=tuple(map(MovedFileResponse.from_moved_file, outcome.moved)),
            skipped_files=tuple(map(SkippedFileResponse.from_skipped_file, outcome.held)),
            log_path=outcome.log,
            run_id=outcome.run_id,
        )
