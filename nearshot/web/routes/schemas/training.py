"""API models of relevance marks, training results and model selection."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from nearshot.library.marks import Mark
from nearshot.trainer.result import QueryComparison, Verdict
from nearshot.web.routes.schemas.base import BoundedText, RecordId, RequestModel, ResponseModel


class MarkRequest(RequestModel, title="Marking"):
    """A relevance label for one photo and one query text."""

    text: BoundedText = Field(alias="text")
    photo_id: RecordId = Field(alias="photo")
    is_right: bool = Field(alias="right")


class UseModelRequest(RequestModel, title="Switch"):
    """The model to activate."""

    model_name: BoundedText = Field(alias="name")


class MarkResponse(ResponseModel, title="Mark"):
    """A stored relevance label."""

    text: str = Field(serialization_alias="text")
    photo_id: int = Field(serialization_alias="id")
    path: Path = Field(serialization_alias="path")
    is_right: bool = Field(serialization_alias="right")

    @classmethod
    def from_mark(cls, mark: Mark) -> Self:
        return cls(text=mark.text, photo_id=mark.id, path=mark.path, is_right=mark.right)


class QueryComparisonResponse(ResponseModel, title="Comparison"):
    """The photo ids of a query's top hits before and after training.

    A training photo from outside the library has an id but no file.
    """

    text: str = Field(serialization_alias="text")
    photo_ids_before: list[int] = Field(serialization_alias="before")
    photo_ids_after: list[int] = Field(serialization_alias="after")

    @classmethod
    def from_comparison(cls, comparison: QueryComparison) -> Self:
        return cls(
            text=comparison.text,
            photo_ids_before=comparison.before,
            photo_ids_after=comparison.after,
        )


class TrainingResultResponse(ResponseModel, title="Verdict"):
    """The result of a training job, with held-out metrics of the previous and the new model."""

    model_name: str = Field(serialization_alias="model")
    is_promoted: bool = Field(serialization_alias="promoted")
    reason: str = Field(serialization_alias="reason")
    metrics_before: dict[str, Any] = Field(serialization_alias="before")
    metrics_after: dict[str, Any] = Field(serialization_alias="after")
    report_path: Path = Field(serialization_alias="report")
    comparisons: list[QueryComparisonResponse] = Field(
        default_factory=list, serialization_alias="comparisons"
    )

    @classmethod
    def from_result(cls, result: Verdict) -> Self:
        return cls(
            model_name=result.model,
            is_promoted=result.promoted,
            reason=result.reason,
            metrics_before=result.before,
            metrics_after=result.after,
            report_path=result.report,
            comparisons=list(map(QueryComparisonResponse.from_comparison, result.comparisons)),
        )
