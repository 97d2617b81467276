"""The models of one library: lookup by role or name, registration, and a cache of loaded models."""

import shutil
import threading
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nearshot.arrays import Vectors
from nearshot.encoders import checkpoints
from nearshot.encoders.base import Encoder
from nearshot.encoders.checkpoints import Checkpoint
from nearshot.encoders.factory import create_encoder
from nearshot.encoders.heads import Head
from nearshot.encoders.preload import PreloadedEncoder
from nearshot.errors import NearshotError, UsageError
from nearshot.registry import artifacts
from nearshot.registry.registration import (
    choose_numbered_name,
    choose_unique_name,
    register_encoder,
)
from nearshot.store import models as model_records
from nearshot.store.database import Store
from nearshot.store.models import ModelRecord, ModelRoles
from nearshot.store.recovery import LOST_CATALOG_MARKER_FILENAME

if TYPE_CHECKING:
    from nearshot.vector_index.index import VectorIndex


@dataclass(frozen=True, eq=False)
class Model:
    """An encoder with an optional trained head. One without a head is a base model."""

    id: int
    name: str
    encoder_id: int
    checkpoint: Checkpoint
    encoder: Encoder
    head: Head | None
    is_trained: bool
    note: str
    directory: Path | None
    """The subdirectory of `models/` with its head or checkpoint. None for a Hub checkpoint."""

    @property
    def supports_text(self) -> bool:
        """Whether its head has a text adapter or, for a base model, its encoder a text tower."""
        return self.head.has_text_adapter if self.head else self.encoder.spec.has_text_tower

    def adapt_image_embeddings(self, image_embeddings: Vectors) -> Vectors:
        """Apply the head, if there is one, to the encoder's `(n, dimension)` image embeddings."""
        return self.head.adapt_image_embeddings(image_embeddings) if self.head else image_embeddings

    def adapt_text_embeddings(self, text_embeddings: Vectors) -> Vectors:
        """Apply the head, if there is one, to the encoder's `(n, dimension)` text embeddings."""
        return self.head.adapt_text_embeddings(text_embeddings) if self.head else text_embeddings


@dataclass(frozen=True)
class ModelSummary:
    """A model's name, its current roles and its origin, as `models list` shows them."""

    name: str
    roles: list[str]
    trained: bool
    note: str
    created: datetime


class ModelRegistry:
    """Thread-safe access to a library's models, each of which is loaded once.

    Three roles select a model: "text" for queries with text, "photo" for photo-only queries, and
    "duplicates". They are read from the catalog on every call, so that a switch by another process
    takes effect immediately. Call `initialize_roles` once after opening the store.

    Args:
        store: The library's store.
        device: "auto", "cpu" or "cuda".
        preloaded_encoder: Used instead of a new encoder, if its checkpoint and device match.
    """

    def __init__(
        self, store: Store, device: str = "auto", preloaded_encoder: PreloadedEncoder | None = None
    ) -> None:
        self.device = device
        self._store = store
        self._preloaded_encoder = preloaded_encoder
        self._lock = threading.RLock()
        self._models_by_id: dict[int, Model] = {}
        self._indexes_by_model_id: dict[int, VectorIndex] = {}
        self._roles_at_last_unload: ModelRoles | None = None

    # Lookups. They fill the in-memory caches, and never change the library.

    def get_roles(self) -> ModelRoles:
        """Return the id of the model in each role."""
        history = model_records.list_role_history(self._store)
        if not history:
            self._store.check_writable()  # `initialize_roles` skips a read-only library.
            raise NearshotError(f"{self._store.directory} has no model. Open the library again.")
        return history[0]

    def get_text_model(self) -> Model:
        """Return the model for queries with text."""
        return self.get_model(self.get_roles().text_model_id)

    def get_photo_model(self) -> Model:
        """Return the model for photo-only queries."""
        return self.get_model(self.get_roles().photo_model_id)

    def get_duplicates_model(self) -> Model:
        """Return the model whose nearest neighbors are the candidates for duplicates."""
        return self.get_model(self.get_roles().duplicates_model_id)

    def get_roles_after_switch(self, model: Model) -> ModelRoles:
        """Return the roles that result from giving `model` every role that it can fill."""
        roles = self.get_roles()
        if not model.supports_text:
            return roles._replace(photo_model_id=model.id)

        # A text-only head does not improve photo queries, so it displaces no other encoder.
        photo_model_id = model.id
        is_text_only_head = model.head is not None and model.head.photo_adapter is None
        photo_encoder_id = self._get_record(roles.photo_model_id).encoder_id
        if is_text_only_head and photo_encoder_id != model.encoder_id:
            photo_model_id = roles.photo_model_id

        # Duplicate detection stays on the last untrained model.
        base_model = self.get_base_model(model)
        duplicates_model_id = roles.duplicates_model_id if base_model.is_trained else base_model.id
        return ModelRoles(
            text_model_id=model.id,
            photo_model_id=photo_model_id,
            duplicates_model_id=duplicates_model_id,
        )

    def get_active_models(self, roles: ModelRoles | None = None) -> list[Model]:
        """Return the models that need a vector index under `roles`, by default the current ones."""
        model_ids = self._get_active_model_ids(roles or self.get_roles())
        return [self.get_model(model_id) for model_id in sorted(model_ids)]

    def get_active_encoders(self) -> dict[int, Encoder]:
        """Return the encoders of the models that have a role, by encoder id.

        No head is loaded, so a damaged one cannot block a switch to another model.
        """
        encoders = {}
        for encoder_id in sorted(self._get_active_encoder_ids(self.get_roles())):
            encoders[encoder_id] = self._get_base_model_of_encoder(encoder_id).encoder
        return encoders

    def list_models(self) -> list[ModelSummary]:
        """Summarize all registered models, oldest first, without loading any."""
        roles = self.get_roles()
        model_ids_by_role = {
            "text": roles.text_model_id,
            "photo": roles.photo_model_id,
            "duplicates": roles.duplicates_model_id,
        }
        return [
            ModelSummary(
                name=record.name,
                roles=[
                    role for role, owner_id in model_ids_by_role.items() if owner_id == record.id
                ],
                trained=record.is_trained,
                note=record.note,
                created=record.created_at,
            )
            for record in model_records.list_models(self._store)
        ]

    def get_model(self, model_id: int) -> Model:
        """Return a registered model. Raises NearshotError if its head is missing or damaged."""
        with self._lock:
            if model_id not in self._models_by_id:
                self._models_by_id[model_id] = self._load_model(self._get_record(model_id))
            return self._models_by_id[model_id]

    def find_model(self, name: str) -> Model | None:
        """Return the registered model called `name`, or None."""
        record = self._find_record(name)
        return self.get_model(record.id) if record else None

    def get_base_model(self, model: Model) -> Model:
        """Return the model that has the same encoder as `model`, and no head."""
        return self._get_base_model_of_encoder(model.encoder_id) if model.head else model

    def get_vector_index(self, model: Model) -> VectorIndex:
        """Return the index of the library's photos, with their embeddings adapted by `model`."""
        from nearshot.vector_index.index import VectorIndex

        with self._lock:
            if model.id not in self._indexes_by_model_id:
                self._indexes_by_model_id[model.id] = VectorIndex(
                    self._store,
                    model.id,
                    model.encoder_id,
                    model.encoder.spec.dimension,
                    adapt_vectors=model.adapt_image_embeddings,
                    load_calibration_queries=partial(_embed_calibration_queries, model),
                    device=self.device,
                )
            return self._indexes_by_model_id[model.id]

    # Registration, removal, export and eviction

    def initialize_roles(self) -> None:
        """Give every role to the default model, if the library is writable and has no roles yet.

        Nothing is downloaded or loaded. After a catalog was lost, the weights in `models/` are
        registered too.
        """
        history = model_records.list_role_history(self._store)
        if history:
            self._roles_at_last_unload = history[0]
            return
        if self._store.is_read_only:
            return

        encoder_id = register_encoder(
            self._store, checkpoints.DEFAULT_CHECKPOINT, checkpoints.DEFAULT_MODEL_NAME
        )
        if (self._store.directory / LOST_CATALOG_MARKER_FILENAME).exists():
            from nearshot.registry.recovery import register_stored_models

            register_stored_models(self._store)
        model_id = self._get_base_model_id(encoder_id)
        model_records.initialize_roles(self._store, ModelRoles(model_id, model_id, model_id))
        self._roles_at_last_unload = self.get_roles()

    def get_or_register(self, name: str) -> Model:
        """Return the model called `name`, or else register it, which may download and convert it.

        Args:
            name: A registered name, a Hub name, a checkpoint directory or an export directory.
        """
        model = self.find_model(name)
        if model is not None:
            return model

        export = artifacts.read_export(Path(name).expanduser())
        if export is None:
            checkpoint = checkpoints.resolve_checkpoint(name)
            model_name = Path(checkpoint.source).name if checkpoint.is_local else name
            return self._register_checkpoint(checkpoint, model_name)

        base_model = self._register_checkpoint(
            export.checkpoint,
            export.base_name,
            is_trained=export.is_encoder_trained,
            note=export.note,
        )
        if export.head is None:
            return base_model
        return self.register_head(base_model, export.head, export.note, export.name)

    def register_head(
        self, base_model: Model, head: Head, note: str, name: str | None = None
    ) -> Model:
        """Save `head` as a model on the encoder of `base_model`, by default named "head-N".

        If that encoder already has an equal head, the existing model is returned.
        """
        self._store.check_writable()
        encoder_id = base_model.encoder_id
        head_directory = artifacts.save_head(self._store.models_directory, head)
        if head_directory not in self._get_model_ids_by_head(encoder_id):
            if name:
                name = choose_unique_name(self._store, name)
            else:
                name = choose_numbered_name(self._store, "head")
            model_records.add_head(self._store, encoder_id, head_directory, name, note)
        return self.get_model(self._get_model_ids_by_head(encoder_id)[head_directory])

    def register_trained_encoder(self, checkpoint_directory: Path, note: str) -> Model:
        """Copy a trained checkpoint into the library as "encoder-N", and delete the original."""
        checkpoint = checkpoints.resolve_checkpoint(str(checkpoint_directory.absolute()))
        name = choose_numbered_name(self._store, "encoder")
        model = self._register_checkpoint(checkpoint, name, is_trained=True, note=note)
        shutil.rmtree(checkpoint_directory)
        return model

    def remove_model(self, name: str) -> None:
        """Delete a model's weights, and its encoder's vectors if no other model uses them.

        Raises:
            UsageError: No model is called `name`.
            NearshotError: The model has a role, or is the base model of a head.
        """
        record = self._find_record(name)
        if record is None:
            raise UsageError(f"There is no model {name!r}. See `nearshot models list`.")
        if record.id in self.get_roles():
            raise NearshotError(f"{name} is in use. Switch with `nearshot models use` first.")
        head_names = [
            other.name
            for other in model_records.list_models(self._store)
            if other.encoder_id == record.encoder_id and other.head_directory
        ]
        if head_names and not record.head_directory:
            raise NearshotError(
                f"{name} is the base of {', '.join(head_names)}. Remove those first."
            )
        for unused_directory in model_records.delete_model(self._store, record.id):
            shutil.rmtree(self._store.models_directory / unused_directory, ignore_errors=True)

    def export_model(self, model: Model, output_directory: Path) -> None:
        """Write `model` to a new or empty directory, which another library can register."""
        base_model = self.get_base_model(model)
        export = artifacts.ModelExport(
            name=model.name,
            note=model.note,
            base_name=base_model.name,
            is_encoder_trained=base_model.is_trained,
            checkpoint=model.checkpoint,
            head=model.head,
        )
        artifacts.write_export(export, output_directory)

    def unload_unused_models(self) -> None:
        """Free the encoders and indexes that no role needs, if the roles have changed.

        While the roles stay the same, a model that was loaded for evaluation stays cached.
        """
        with self._lock:
            history = model_records.list_role_history(self._store)
            if not history or history[0] == self._roles_at_last_unload:
                return
            roles = history[0]
            active_encoder_ids = self._get_active_encoder_ids(roles)
            for model in list(self._models_by_id.values()):
                if model.encoder_id not in active_encoder_ids:
                    del self._models_by_id[model.id]
            for model_id in self._indexes_by_model_id.keys() - self._get_active_model_ids(roles):
                del self._indexes_by_model_id[model_id]
            self._roles_at_last_unload = roles

    def _register_checkpoint(
        self, checkpoint: Checkpoint, name: str, *, is_trained: bool = False, note: str = ""
    ) -> Model:
        """Return the base model of `checkpoint`, after validating and registering it if new."""
        encoder_id = model_records.find_encoder_id(
            self._store, checkpoint.revision, checkpoint.variant
        )
        if encoder_id is None:
            _ = create_encoder(checkpoint, self.device).spec  # Raises if it cannot run.
            unique_name = choose_unique_name(self._store, name)
            encoder_id = register_encoder(
                self._store, checkpoint, unique_name, is_trained=is_trained, note=note
            )
        return self._get_base_model_of_encoder(encoder_id)

    def _load_model(self, record: ModelRecord) -> Model:
        head = None
        directory = None
        if record.head_directory:
            base_model = self._get_base_model_of_encoder(record.encoder_id)
            checkpoint, encoder = base_model.checkpoint, base_model.encoder
            directory = self._store.models_directory / record.head_directory
            head = artifacts.read_head(directory)
        else:
            encoder_record = model_records.get_encoder(self._store, record.encoder_id)
            source = encoder_record.source
            if encoder_record.is_local:
                directory = self._store.models_directory / source
                source = str(directory)
            checkpoint = Checkpoint(source, encoder_record.revision, encoder_record.variant)
            encoder = self._take_or_create_encoder(checkpoint)
        return Model(
            id=record.id,
            name=record.name,
            encoder_id=record.encoder_id,
            checkpoint=checkpoint,
            encoder=encoder,
            head=head,
            is_trained=record.is_trained,
            note=record.note,
            directory=directory,
        )

    def _take_or_create_encoder(self, checkpoint: Checkpoint) -> Encoder:
        preloaded = self._preloaded_encoder
        if preloaded and preloaded.checkpoint == checkpoint and preloaded.device == self.device:
            self._preloaded_encoder = None  # Otherwise eviction could not free it.
            return preloaded.encoder
        return create_encoder(checkpoint, self.device)

    def _get_active_model_ids(self, roles: ModelRoles) -> set[int]:
        # The text model's base model searches the texts that its head rejects.
        text_encoder_id = self._get_record(roles.text_model_id).encoder_id
        return {*roles, self._get_base_model_id(text_encoder_id)}

    def _get_active_encoder_ids(self, roles: ModelRoles) -> set[int]:
        records = model_records.list_models(self._store)
        return {record.encoder_id for record in records if record.id in roles}

    def _get_base_model_of_encoder(self, encoder_id: int) -> Model:
        return self.get_model(self._get_base_model_id(encoder_id))

    def _get_base_model_id(self, encoder_id: int) -> int:
        return self._get_model_ids_by_head(encoder_id)[None]

    def _get_model_ids_by_head(self, encoder_id: int) -> dict[str | None, int]:
        """Return an encoder's model ids by head directory. The base model's key is None."""
        return {
            record.head_directory: record.id
            for record in model_records.list_models(self._store)
            if record.encoder_id == encoder_id
        }

    def _get_record(self, model_id: int) -> ModelRecord:
        records_by_id = {record.id: record for record in model_records.list_models(self._store)}
        return records_by_id[model_id]

    def _find_record(self, name: str) -> ModelRecord | None:
        for record in model_records.list_models(self._store):
            if record.name == name:
                return record
        return None


def _embed_calibration_queries(model: Model) -> Vectors:
    """Return the text queries on which a compressed index calibrates its recall, if any."""
    from nearshot.registry.stock_queries import CALIBRATION_QUERIES

    if not model.supports_text:
        return np.empty((0, model.encoder.spec.dimension), np.float32)
    return model.adapt_text_embeddings(model.encoder.embed_texts(CALIBRATION_QUERIES))
