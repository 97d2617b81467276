"""`Library`, the public Python API. The CLI and the HTTP API are thin layers over it.

Methods import their implementation on first use, so that a search loads only what it needs.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from nearshot.errors import NotFound
from nearshot.indexer.scan.roots import resolve_directories
from nearshot.indexer.stages import Stages
from nearshot.library.directories import refresh_directories, require_photos
from nearshot.library.refinement import finish_second_stage
from nearshot.library.search import build_search_request, search_photos
from nearshot.library.status import (
    PhotoDetails,
    Status,
    check_and_schedule_repairs,
    get_photo_details,
    get_status,
    require_photo_files,
)
from nearshot.paths import AnyPath, make_absolute, resolve_library_directory
from nearshot.progress import Progress, ignore_progress
from nearshot.registry.context import LibraryContext
from nearshot.registry.models import ModelRegistry
from nearshot.retrieval.filters import DateLike, SearchFilter
from nearshot.retrieval.hits import Hit
from nearshot.retrieval.ranking import list_newest_photos
from nearshot.store.database import Store
from nearshot.store.file_queries import ALL_FILES, FileFilter, list_cameras
from nearshot.store.roots import list_roots

if TYPE_CHECKING:
    from nearshot.duplicates.comparison import Comparison
    from nearshot.duplicates.removal.restore import RemovalRun, RestoreReport
    from nearshot.duplicates.removal.results import Outcome, Plan
    from nearshot.duplicates.types import Group
    from nearshot.encoders.preload import PreloadedEncoder
    from nearshot.indexer.ingest import PhotoSource
    from nearshot.indexer.runner import IndexReport
    from nearshot.library.marks import Mark, PairMark
    from nearshot.registry.models import ModelSummary
    from nearshot.retrieval.bulk import Classification, ClassificationBatch
    from nearshot.retrieval.query_images import QueryImage
    from nearshot.store.training_sets import ExampleSet
    from nearshot.trainer.result import Verdict

_LIST_OPTION_NAMES = ("like", "avoid", "unlike", "folders")


class Library:
    """A photo library: one directory that holds a catalog, trained models and caches.

    An instance is thread-safe, and a context manager that closes it on exit. A parameter that takes
    several texts, paths, ids or images also takes a single one. Invalid arguments raise
    `UsageError`, and other expected failures raise `NearshotError`.

    Args:
        path: The library directory, which is created if missing. Defaults to `NEARSHOT_LIBRARY`,
            else the platform's user data directory.
        device: "cpu", "cuda", or "auto" for a GPU if one is available.
        progress: Called as `progress(title, total, unit)` for each stage of a long operation. It
            returns a context manager that yields a function, which receives completed item counts.
        preloaded_encoder: An encoder that the CLI started loading before it imported this module.
    """

    def __init__(
        self,
        path: AnyPath | None = None,
        *,
        device: str = "auto",
        progress: Progress = ignore_progress,
        preloaded_encoder: PreloadedEncoder | None = None,
    ) -> None:
        self.path = resolve_library_directory(path)
        self.store = Store(self.path)
        self.registry = ModelRegistry(self.store, device, preloaded_encoder)
        self.registry.initialize_roles()
        self.context = LibraryContext(self.store, self.registry, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the catalog's database connections."""
        self.store.close()

    def warm(self) -> None:
        """Load the text encoder and its vector index, so that the first search is fast."""
        self.registry.unload_unused_models()
        base_model = self.registry.get_base_model(self.registry.get_text_model())
        base_model.encoder.load_tower("text")
        self.registry.get_vector_index(base_model).load_segments()

    # Indexing

    def index(
        self,
        *folders: AnyPath,
        exclude: Iterable[str] = (),
        clear_excludes: bool = False,
        model: AnyPath | None = None,
        ray: str | None = None,
        single_stage: bool = False,
    ) -> IndexReport:
        """Scan directories, and embed the photos whose content is new.

        On a CPU, a large backlog takes two stages: a faster model makes every photo searchable with
        a provisional embedding, and the active model then replaces those.

        Args:
            folders: Directories to register and scan. By default, all registered directories.
            exclude: Patterns in .gitignore syntax, which are stored for later runs too.
            clear_excludes: Delete the directories' stored patterns first.
            model: A model to switch to, as for `use_model`.
            ray: The address of a Ray cluster to embed on, or "local" to start one.
            single_stage: Skip the provisional embeddings, which takes less time in total.
        """
        from nearshot.indexer.model_switch import switch_model_and_index
        from nearshot.indexer.runner import index_directories

        directories = resolve_directories(self.store, folders)
        index_options: dict[str, Any] = {
            "exclude": _convert_to_list(exclude),
            "clear_excludes": clear_excludes,
            "ray_address": ray,
            "stages": Stages.SINGLE if single_stage else Stages.BOTH,
        }
        if model is None:
            return index_directories(self.context, directories, **index_options)
        target_model = self.registry.get_or_register(os.fspath(model))
        return switch_model_and_index(self.context, target_model, directories, **index_options)

    def watch(self, *folders: AnyPath) -> Iterator[IndexReport]:
        """Return an endless iterator that reindexes `folders` whenever their files change.

        It yields a report for each run that changed something. `folders` must already be indexed,
        and defaults to all registered directories.
        """
        from nearshot.indexer.watcher import watch_directories

        directories = resolve_directories(self.store, folders) or self.folders()
        return watch_directories(self.context, directories)

    def forget(self, folder: AnyPath) -> int:
        """Erase a directory's paths, embeddings, thumbnails and marks, and return its file count.

        The files themselves are not modified.
        """
        from nearshot.indexer.forget import forget_directory

        return forget_directory(self.context, folder)

    # Search

    def search(
        self,
        text: str | None = None,
        *,
        like: Iterable[QueryImage] = (),
        avoid: Iterable[str] = (),
        unlike: Iterable[QueryImage] = (),
        folders: Iterable[AnyPath] = (),
        refresh: bool = True,
        after: DateLike = None,
        before: DateLike = None,
        camera: str | None = None,
        limit: int | None = 20,
        sort: Literal["score", "date"] = "score",
    ) -> list[Hit]:
        """Rank photos by cosine similarity to a query of text, example images or both.

        Args:
            text: A description of the photos. Optional if `like` is set.
            like: Positive examples: paths, directories, photo ids, file contents or Pillow images.
            avoid: Negative texts. They shift the query vector, and do not filter.
            unlike: Negative examples, in the same forms as `like`.
            folders: Search only these directories.
            refresh: Index `folders` before searching. A large backlog gets only the first stage,
                and then at most the 40 best provisional hits are embedded exactly.
            after: Keep photos taken at or after the start of this year, month or day ("2024-06").
            before: Keep photos taken before the start of this year, month or day.
            camera: Keep photos whose camera make or model contains this text.
            limit: The number of hits, or None for all hits above the model's match threshold. None
                requires a plain text query and a model with a calibrated threshold, and first
                finishes the second indexing stage.
            sort: Order the hits by descending "score" or "date". This does not affect which hits
                are returned.

        Raises:
            NearshotError: No photo is indexed (in `folders`, if set).
        """
        [hits] = self.search_each(
            [text],
            like=like,
            avoid=avoid,
            unlike=unlike,
            folders=folders,
            refresh=refresh,
            after=after,
            before=before,
            camera=camera,
            limit=limit,
            sort=sort,
        )
        return hits

    def search_each(self, texts: Iterable[str | None], **options: Any) -> Iterator[list[Hit]]:
        """Return an iterator over the hits of each of `texts`, which are embedded in batches.

        `options` are the keyword arguments of `search`. They are validated, and `folders` are
        indexed, during this call and not on the first iteration.
        """
        for name in _LIST_OPTION_NAMES:
            if name in options:
                options[name] = _convert_to_list(options[name])
        request = build_search_request(options)
        self.registry.unload_unused_models()
        return search_photos(self.context, _convert_to_list(texts), request)

    def recent(
        self,
        *,
        folders: Iterable[AnyPath] = (),
        after: DateLike = None,
        before: DateLike = None,
        camera: str | None = None,
        limit: int = 20,
        offset: int = 0,
    ) -> list[Hit]:
        """Return up to `limit` photos, newest first, after skipping `offset`. Scores are zero.

        The filters are those of `search`, but `folders` are not indexed first.
        """
        search_filter = SearchFilter(
            folders=_convert_to_list(folders), after=after, before=before, camera=camera
        )
        directories = resolve_directories(self.store, search_filter.folders)
        file_filter = search_filter.build_file_filter(directories)
        return list_newest_photos(self.store, file_filter, limit, offset)

    def classify(
        self, labels: Iterable[str], *, folders: Iterable[AnyPath] = (), refresh: bool = True
    ) -> Iterator[Classification]:
        """Classify each photo zero-shot, as the label with the highest cosine similarity.

        Args:
            labels: At least two distinct texts.
            folders: Classify only the photos in these directories.
            refresh: Index `folders` first.
        """
        batches = self.classify_in_batches(labels, folders=folders, refresh=refresh)
        return chain.from_iterable(batches)

    def classify_in_batches(
        self, labels: Iterable[str], *, folders: Iterable[AnyPath] = (), refresh: bool = True
    ) -> Iterator[ClassificationBatch]:
        """Return the results of `classify` as batches of lists, without an object per photo."""
        from nearshot.retrieval.bulk import classify_photos, validate_labels

        labels_by_text = validate_labels(_convert_to_list(labels))
        directories = resolve_directories(self.store, _convert_to_list(folders))
        if refresh:
            refresh_directories(self.context, directories, Stages.SINGLE)
        require_photos(self.store, directories)
        finish_second_stage(self.context, FileFilter(directories))
        return classify_photos(self.context, labels_by_text, FileFilter(directories=directories))

    def export(self, file: AnyPath) -> int:
        """Write each indexed file's path and embedding to a .npz `file`, and return the row count.

        The arrays are `paths`, shaped (n,), and `vectors`, shaped (n, dimension), which are the
        active text model's L2-normalized float32 image embeddings.
        """
        from nearshot.retrieval.bulk import export_embeddings, validate_export_path

        require_photos(self.store)
        output_path = Path(make_absolute(file))
        validate_export_path(output_path)
        finish_second_stage(self.context, ALL_FILES)
        return export_embeddings(self.store, self.registry.get_text_model(), output_path)

    # Inspection

    def status(self, *, check: bool = False) -> Status:
        """Return the library's counts, directories, models, devices and skipped files.

        Args:
            check: Also verify the catalog and the vector indexes, and fill `Status.problems`.
                Faulty index segments are marked for the next `index` to rebuild.
        """
        self.registry.unload_unused_models()
        status = get_status(self.context)
        if check:
            return replace(status, problems=check_and_schedule_repairs(self.context))
        return status

    def folders(self) -> list[str]:
        """Return the sorted paths of the registered root directories."""
        return list_roots(self.store)

    def cameras(self) -> list[str]:
        """Return the sorted, distinct camera names of the indexed photos."""
        return list_cameras(self.store)

    def photo(self, photo_id: int) -> PhotoDetails:
        """Return a photo's paths and metadata. Raises `NotFound` for an unknown `photo_id`."""
        return get_photo_details(self.store, photo_id)

    def thumbnail(self, photo_id: int) -> bytes:
        """Return a photo's JPEG thumbnail, which is cached and so available while it is offline.

        Raises:
            NotFound: `photo_id` is unknown, or has neither a cached thumbnail nor a readable file.
        """
        from nearshot.photo_files import load_or_create_thumbnail

        require_photo_files(self.store, photo_id)
        jpeg = load_or_create_thumbnail(self.store, photo_id)
        if jpeg is None:
            raise NotFound(f"Photo {photo_id} has no cached thumbnail and no readable file.")
        return jpeg

    def picture(self, photo_id: int, side: int = 2048) -> bytes:
        """Return a photo as a JPEG whose longer side is at most `side` pixels.

        If none of its files is readable, this returns `thumbnail(photo_id)`.
        """
        from nearshot.photo_files import render_jpeg

        require_photo_files(self.store, photo_id)
        return render_jpeg(self.store, photo_id, side) or self.thumbnail(photo_id)

    # Duplicates

    def duplicates(
        self,
        *,
        folders: Iterable[AnyPath] = (),
        refresh: bool = True,
        similar: bool = False,
        keep_in: AnyPath | None = None,
    ) -> list[Group]:
        """Find groups of duplicate files, and choose the file to keep in each.

        Args:
            folders: Look only in these directories and in `keep_in`. By default, everywhere.
            refresh: Index `folders` first, and `keep_in` with them.
            similar: Also group different shots of one scene, such as a burst.
            keep_in: Prefer the files in this directory as keepers.
        """
        from nearshot.duplicates.finder import find_duplicates

        self.store.check_writable()  # Image features and pair results are cached in the library.
        self.registry.unload_unused_models()
        requested_paths = _convert_to_list(folders)
        input_paths = list(requested_paths)
        if requested_paths and keep_in:
            input_paths.append(keep_in)
        input_directories = resolve_directories(self.store, input_paths)
        if refresh:
            refresh_directories(self.context, input_directories, Stages.SINGLE)
        require_photos(self.store, input_directories)
        finish_second_stage(self.context, FileFilter(input_directories))
        return find_duplicates(
            self.context,
            directories=resolve_directories(self.store, requested_paths),
            include_similar=similar,
            keep_in=self._resolve_optional_directory(keep_in),
        )

    def compare(self, a: PhotoSource, b: PhotoSource) -> Comparison:
        """Return the embedding distance of two photos, and the kind of duplicate that they are.

        Each is a photo id, or the path of a file that need not be indexed.
        """
        from nearshot.duplicates.comparison import compare_photos

        return compare_photos(self.context, a, b)

    def plan_removal(
        self,
        groups: Sequence[Group],
        *,
        folders: Iterable[AnyPath] = (),
        keep_in: AnyPath | None = None,
        chosen: Collection[int] | None = None,
    ) -> Plan:
        """Decide which files of `groups` can be removed safely. No file is moved.

        Args:
            groups: Results of `duplicates`.
            folders: Remove only files in these directories.
            keep_in: As passed to `duplicates`. A file whose keeper is on another drive is normally
                retained as a possible backup, but not if only the keeper is in this directory.
            chosen: The `file_id`s of the members to remove. By default, all identical files and
                copies.

        Raises:
            NotFound: An id in `chosen` belongs to no member of `groups`.
        """
        from nearshot.duplicates.removal.planner import plan_removal

        return plan_removal(
            self.store,
            groups,
            directories=resolve_directories(self.store, _convert_to_list(folders)),
            keep_in=self._resolve_optional_directory(keep_in),
            selected_file_ids=chosen,
        )

    def remove(self, plan: Plan, *, move_to: AnyPath | None = None) -> Outcome:
        """Move the files of `plan` to the system trash, or below the directory `move_to`.

        Each file is verified again just before it is moved. Every move is logged, so that
        `restore_files` can undo it.
        """
        from nearshot.duplicates.removal.remover import execute_plan

        destination_directory = None if move_to is None else Path(make_absolute(move_to))
        return execute_plan(self.store, plan, destination_directory, self.context.progress)

    def restore_files(self, run_id: str | None = None) -> RestoreReport:
        """Undo the removal `run_id`, by default the most recent one that is not yet restored.

        No file is overwritten and nothing is embedded. Raises `NotFound` if there is no such run.
        """
        from nearshot.duplicates.removal.restore import restore_run

        return restore_run(self.store, run_id, self.context.progress)

    def list_removals(self) -> list[RemovalRun]:
        """Return the logged removal runs, newest first."""
        from nearshot.duplicates.removal.restore import list_runs

        return list_runs(self.store)

    # Marks and training

    def mark(
        self, text: str, right: Iterable[PhotoSource] = (), wrong: Iterable[PhotoSource] = ()
    ) -> int:
        """Label photos as matching (`right`) or not matching (`wrong`) the query `text`.

        Photos are ids, paths or directories, and need not be indexed. The marks apply to that
        query immediately, and `train` learns from them. Returns the number of photos marked.
        """
        from nearshot.library.marks import add_marks

        return add_marks(self.context, text, _convert_to_list(right), _convert_to_list(wrong))

    def unmark(self, text: str, photos: Iterable[PhotoSource] | None = None) -> int:
        """Delete the marks for `text` on `photos` (by default, all), and return their count."""
        from nearshot.library.marks import remove_marks

        return remove_marks(self.store, text, None if photos is None else _convert_to_list(photos))

    def marks(self, text: str | None = None) -> list[Mark]:
        """Return the marks for the query `text`, or by default for all queries."""
        from nearshot.library.marks import list_marks

        return list_marks(self.store, text)

    def mark_pair(self, a: PhotoSource, b: PhotoSource, same: bool) -> None:
        """Label two photos, each an id or a path, as duplicates (`same`) or as non-duplicates."""
        from nearshot.library.marks import add_pair_mark

        add_pair_mark(self.context, a, b, same)

    def unmark_pair(self, a: PhotoSource, b: PhotoSource) -> int:
        """Delete the mark on a pair, in either order, and return how many there were (0 or 1)."""
        from nearshot.library.marks import remove_pair_mark

        return remove_pair_mark(self.store, a, b)

    def pair_marks(self) -> list[PairMark]:
        """Return all labels that `mark_pair` has stored."""
        from nearshot.library.marks import list_pair_marks

        return list_pair_marks(self.store)

    def train(self, **options: Any) -> Verdict:
        """Train a head or an encoder, and activate it if it beats the active model in validation.

        The new model is registered either way. `options` are the flags of `nearshot train` as
        keywords, such as `batch_size=32`: see `nearshot.trainer.config.TrainingOptions`.
        """
        from nearshot.trainer.config import TrainingOptions
        from nearshot.trainer.pipeline import train_model

        return train_model(self.context, TrainingOptions(**options))

    def examples(self) -> list[ExampleSet]:
        """Return the labeled sets that earlier training runs stored in the catalog."""
        from nearshot.store.training_sets import list_example_sets

        return list_example_sets(self.store)

    def remove_examples(self, name: str) -> None:
        """Delete the labeled set that was read from the path `name`. No model is changed."""
        from nearshot.store.training_sets import delete_example_set

        delete_example_set(self.store, name)

    def evaluate(
        self,
        *,
        folders: AnyPath | None = None,
        captions: AnyPath | None = None,
        pairs: AnyPath | None = None,
        model: AnyPath | None = None,
    ) -> dict[str, Any]:
        """Compute metrics on exactly one of the datasets `folders`, `captions` and `pairs`.

        Args:
            folders: A directory with one subdirectory per class.
            captions: A CSV or JSON Lines file with the columns `image` and `caption`.
            pairs: A CSV or JSON Lines file with the columns `a`, `b` and `same`.
            model: A name as for `use_model`. The model is registered if it is new, but is not
                activated. By default, the active models are evaluated.

        Returns:
            Those of `text_to_image`, `image_to_image` (each with recall@k and mAP),
            `zero_shot_top1` and `verification` (AUC, EER and threshold) that apply to the dataset.
        """
        from nearshot.library.evaluate import evaluate_dataset

        requested_model = None if model is None else self.registry.get_or_register(os.fspath(model))
        evaluation = evaluate_dataset(
            self.context,
            requested_model,
            classes_directory=folders,
            captions_path=captions,
            pairs_path=pairs,
        )
        return evaluation.get_metrics()

    # Models

    def list_models(self) -> list[ModelSummary]:
        """Return the registered models. An active model has at least one role."""
        return self.registry.list_models()

    def use_model(self, name: AnyPath) -> None:
        """Embed every photo with the model `name`, then activate it.

        `name` is a registered model, "fast", a Hugging Face Hub name, or the directory of a
        checkpoint or an export. Calling this again resumes an interrupted switch.
        """
        from nearshot.indexer.model_switch import switch_model

        switch_model(self.context, self.registry.get_or_register(os.fspath(name)))

    def rollback(self) -> None:
        """Reactivate the models that were active before the last switch or promotion."""
        from nearshot.indexer.model_switch import rollback_model

        rollback_model(self.context)

    def remove_model(self, name: str) -> None:
        """Delete an inactive model, and its embeddings unless another model shares its encoder."""
        with self.store.acquire_lock("removing a model"):
            self.registry.remove_model(name)

    def export_model(self, name: str, folder: AnyPath) -> None:
        """Write the model `name` to the new directory `folder`, for another library's `use_model`.

        `name` is as for `use_model`, and the model is registered if it is new.
        """
        model = self.registry.get_or_register(name)
        self.registry.export_model(model, Path(make_absolute(folder)))

    def _resolve_optional_directory(self, path: AnyPath | None) -> str | None:
        if path is None:
            return None
        [directory] = resolve_directories(self.store, [path])
        return directory


def _convert_to_list[Item](items: Iterable[Item]) -> list[Item]:
    """Return `items` as a list. A str, a bytes object or a non-iterable is a single item."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        return [items]  # type: ignore[list-item]
    return list(items)
