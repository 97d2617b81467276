"""API models of the server's settings, the library's status, and indexing."""

from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import Field

from nearshot.indexer.runner import IndexReport
from nearshot.library.status import Status
from nearshot.registry.models import ModelSummary
from nearshot.store.file_queries import SkippedPath
from nearshot.store.roots import RootDirectory
from nearshot.web.routes.schemas.base import RequestModel, ResponseModel


class IndexRequest(RequestModel, title="Refresh"):
    """The options of an indexing job."""

    add_suggested_directory: bool = Field(
        default=False,
        alias="suggested",
        description="Index the directory that `/api/settings` suggests.",
    )


class SettingsResponse(ResponseModel, title="Settings"):
    """The server's limits, and the ids of the library's root directories."""

    read_only: bool = Field(serialization_alias="read_only")
    max_upload_bytes: int = Field(serialization_alias="upload_bytes")
    root_directories_by_id: dict[str, str] = Field(
        serialization_alias="folders", description="The paths of the root directories, by id."
    )
    suggested_directory: Path | None = Field(serialization_alias="suggested")


class RootDirectoryResponse(ResponseModel, title="Folder"):
    """A directory that is registered for indexing."""

    path: str = Field(serialization_alias="path")
    file_count: int = Field(serialization_alias="files")
    is_offline: bool = Field(serialization_alias="offline")
    exclude_patterns: list[str] = Field(serialization_alias="exclude")

    @classmethod
    def from_root_directory(cls, directory: RootDirectory) -> Self:
        return cls(
            path=directory.path,
            file_count=directory.files,
            is_offline=directory.offline,
            exclude_patterns=directory.exclude,
        )


class ModelSummaryResponse(ResponseModel, title="Listed"):
    """A registered model, as `nearshot models list` shows it."""

    name: str = Field(serialization_alias="name")
    roles: list[str] = Field(serialization_alias="roles")
    is_trained: bool = Field(serialization_alias="trained")
    note: str = Field(serialization_alias="note")
    created_at: datetime = Field(serialization_alias="created")

    @classmethod
    def from_summary(cls, model: ModelSummary) -> Self:
        return cls(
            name=model.name,
            roles=model.roles,
            is_trained=model.trained,
            note=model.note,
            created_at=model.created,
        )


class SkippedPathResponse(ResponseModel, title="Skip"):
    """A file or directory that could not be indexed."""

    path: str = Field(serialization_alias="path")
    reason: str = Field(serialization_alias="reason")

    @classmethod
    def from_skipped_path(cls, skipped_path: SkippedPath) -> Self:
        return cls(path=skipped_path.path, reason=skipped_path.reason)


class StatusResponse(ResponseModel, title="Status"):
    """The library's contents and devices. The counts include offline files."""

    library_directory: Path = Field(serialization_alias="library")
    photo_count: int = Field(serialization_alias="photos")
    file_count: int = Field(serialization_alias="files")
    pending_file_count: int = Field(
        serialization_alias="pending", description="Files that were scanned but not yet read."
    )
    root_directories: list[RootDirectoryResponse] = Field(serialization_alias="folders")
    models: list[ModelSummaryResponse] = Field(serialization_alias="models")
    can_roll_back: bool = Field(serialization_alias="can_roll_back")
    device: str = Field(serialization_alias="device")
    device_reason: str = Field(serialization_alias="device_reason")
    search_device: str = Field(serialization_alias="search_device")
    search_device_reason: str = Field(serialization_alias="search_device_reason")
    skipped_paths: list[SkippedPathResponse] = Field(serialization_alias="skipped")
    damaged_paths: list[str] = Field(serialization_alias="damaged")
    integrity_problems: list[str] | None = Field(serialization_alias="problems")

    @classmethod
    def from_status(cls, status: Status) -> Self:
        return cls(
            library_directory=status.library,
            photo_count=status.photos,
            file_count=status.files,
            pending_file_count=status.pending,
            root_directories=[
                RootDirectoryResponse.from_root_directory(root) for root in status.folders
            ],
            models=[ModelSummaryResponse.from_summary(model) for model in status.models],
            can_roll_back=status.can_roll_back,
            device=status.device,
            device_reason=status.device_reason,
            search_device=status.search_device,
            search_device_reason=status.search_device_reason,
            skipped_paths=[SkippedPathResponse.from_skipped_path(path) for path in status.skipped],
            damaged_paths=status.damaged,
            integrity_problems=status.problems,
        )


class IndexReportResponse(ResponseModel, title="IndexReport"):
    """The result of an indexing job. `embedded` counts photos, and the other numbers files."""

    added_count: int = Field(serialization_alias="added")
    changed_count: int = Field(serialization_alias="changed")
    moved_count: int = Field(serialization_alias="moved")
    unchanged_count: int = Field(serialization_alias="unchanged")
    missing_count: int = Field(serialization_alias="missing")
    embedded_count: int = Field(serialization_alias="embedded")
    skipped_paths: list[SkippedPathResponse] = Field(serialization_alias="skipped")
    ignored_count: int = Field(serialization_alias="ignored")
    offline_directories: list[str] = Field(serialization_alias="offline")
    excluded_count: int = Field(
        default=0,
        serialization_alias="excluded",
        description="The `missing` files that match a new exclusion pattern.",
    )

    @classmethod
    def from_report(cls, report: IndexReport) -> Self:
        return cls(
            added_count=report.added,
            changed_count=report.changed,
            moved_count=report.moved,
            unchanged_count=report.unchanged,
            missing_count=report.missing,
            embedded_count=report.embedded,
            skipped_paths=[SkippedPathResponse.from_skipped_path(path) for path in report.skipped],
            ignored_count=report.ignored,
            offline_directories=report.offline,
            excluded_count=report.excluded,
        )
