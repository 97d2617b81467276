"""Resolves a model name to a pinned checkpoint, and locates or downloads its files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nearshot.errors import NearshotError, UsageError
from nearshot.progress import logger

DEFAULT_MODEL_NAME = "google/siglip2-base-patch16-224"
FAST_MODEL_NAME = "fast"
"""An alias of `STUDENT_VARIANT`, except in a library that has a model with this name."""

# Catalogs and exports store these values. Each is also the name of the variant's model.
MERGING_VARIANT = "fast"
"""The default weights with token merging. Only existing libraries and exports refer to it."""
STUDENT_VARIANT = "fast-2"
"""The default weights on a smaller input, with the adapter in `STUDENT_ADAPTER_PATH`."""
VARIANTS = ("", MERGING_VARIANT, STUDENT_VARIANT)

STUDENT_ADAPTER_PATH = Path(__file__).with_name("fast_adapter.safetensors")
"""It determines stored embeddings, so a retrained adapter needs a new variant."""

TOKENIZER_FILENAMES = ["tokenizer.model", "spiece.model", "tokenizer.json", "tokenizer_config.json"]
_CONFIG_FILENAMES = ["config.json", "preprocessor_config.json"]
_REQUIRED_PATTERNS = [*_CONFIG_FILENAMES, "model*.safetensors"]
_CHECKPOINT_PATTERNS = [*_CONFIG_FILENAMES, "model*.safetensors*", *TOKENIZER_FILENAMES]


@dataclass(frozen=True)
class Checkpoint:
    """Weights in the layout of transformers. `revision` and `variant` determine the embeddings.

    Attributes:
        source: A Hugging Face Hub repository name, or the absolute path of a directory.
        revision: The Hub commit, or the content hash of the directory.
        variant: One of `VARIANTS`. It modifies only the photo tower, and "" modifies nothing.
    """

    source: str
    revision: str
    variant: str = ""

    @property
    def is_local(self) -> bool:
        """Whether `source` is a directory."""
        return Path(self.source).is_absolute()

    @property
    def without_variant(self) -> Self:
        """The unmodified weights, which have the same text tower."""
        return replace(self, variant="")


DEFAULT_CHECKPOINT = Checkpoint(DEFAULT_MODEL_NAME, "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2")


def resolve_checkpoint(name: str) -> Checkpoint:
    """Pin a Hub name or a directory to its current revision. An uncached Hub model is downloaded.

    Raises:
        UsageError: `name` is neither, or the checkpoint lacks a required file.
        NearshotError: The download failed.
    """
    if name == DEFAULT_MODEL_NAME:
        return DEFAULT_CHECKPOINT
    if name in (FAST_MODEL_NAME, STUDENT_VARIANT):
        return replace(DEFAULT_CHECKPOINT, variant=STUDENT_VARIANT)

    directory = Path(name).expanduser()
    if directory.is_dir():
        _check_required_files(directory, name)
        return Checkpoint(str(directory.resolve()), _hash_checkpoint_files(directory))

    is_hub_name = name.count("/") == 1 and not name.startswith(("/", ".", "~"))
    if not is_hub_name:
        raise UsageError(
            f"There is no model {name!r}. Pass a checkpoint directory, or a Hugging Face Hub name "
            f"such as {DEFAULT_MODEL_NAME}."
        )
    snapshot_directory = _fetch_hub_snapshot(name, "main")
    return Checkpoint(name, revision=snapshot_directory.name)


def get_student_checkpoint(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the student that approximates `checkpoint`'s embeddings. Only the default has one."""
    if checkpoint.revision != DEFAULT_CHECKPOINT.revision or checkpoint.variant:
        return None
    return replace(checkpoint, variant=STUDENT_VARIANT)


def get_adapter_path(checkpoint: Checkpoint) -> Path | None:
    """Return the adapter that must be applied to the files of `checkpoint`, if there is one."""
    return STUDENT_ADAPTER_PATH if checkpoint.variant == STUDENT_VARIANT else None


def fetch_checkpoint(checkpoint: Checkpoint) -> Path:
    """Return the directory of the checkpoint's files, after downloading them if necessary.

    Raises:
        NearshotError: The download failed, or a local directory does not match its revision.
    """
    if not checkpoint.is_local:
        return _fetch_hub_snapshot(checkpoint.source, checkpoint.revision)
    directory = Path(checkpoint.source)
    if _hash_checkpoint_files(directory) != checkpoint.revision:
        raise NearshotError(
            f"The model in {directory} is missing, or has changed since it was registered. "
            "Restore it, or select another model with `nearshot models use`."
        )
    return directory


def _fetch_hub_snapshot(repository: str, revision: str) -> Path:
    """Return the snapshot directory, and use the network only if the Hub cache lacks it."""
    import huggingface_hub

    def get_snapshot(*, local_files_only: bool) -> Path:
        directory = huggingface_hub.snapshot_download(
            repository,
            revision=revision,
            allow_patterns=_CHECKPOINT_PATTERNS,
            local_files_only=local_files_only,
        )
        return Path(directory)

    try:
        directory = get_snapshot(local_files_only=True)
        _check_required_files(directory, repository)
        return directory
    except (OSError, ValueError, UsageError):
        logger.info("Downloading %s. This happens once.", repository)

    try:
        directory = get_snapshot(local_files_only=False)
    except Exception as error:  # Hub, HTTP and disk errors share no other base class.
        raise NearshotError(
            f"Could not download {repository} ({type(error).__name__}). Check the name, the "
            "network and the free disk space, and run again; or pass a checkpoint directory."
        ) from error
    _check_required_files(directory, repository)
    return directory


def _check_required_files(directory: Path, model_name: str) -> None:
    for pattern in _REQUIRED_PATTERNS:
        if not any(directory.glob(pattern)):
            raise UsageError(
                f"{model_name} has no {pattern}. "
                "Choose an image model that transformers has saved as safetensors."
            )


def _hash_checkpoint_files(directory: Path) -> str:
    """Hash the names and contents of the config, weight and tokenizer files in `directory`."""
    import hashlib

    import xxhash

    paths: set[Path] = set()
    for pattern in _CHECKPOINT_PATTERNS:
        paths.update(directory.glob(pattern))

    hasher = xxhash.xxh3_128()
    for path in sorted(paths):
        hasher.update(path.name.encode())
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest()
