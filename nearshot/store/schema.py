"""Every table of the catalog, and the SQL expressions that the query modules share.

SQL names are part of the released format and never change. Where the Python name of a column
differs, `key=` maps it: `Column("modified", key="mtime")` is `files.c.mtime` in queries.
"""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, SupportsInt

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    ColumnElement,
    DateTime,
    Dialect,
    Float,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    TypeDecorator,
    UniqueConstraint,
    column,
    false,
    func,
    select,
    text,
)


class PathBytes(TypeDecorator[str]):
    """A path, stored as bytes because a file name need not be valid in any encoding."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        """Encode a path with the file system encoding, for storage."""
        return None if value is None else os.fsencode(value)

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        """Decode a stored path with the file system encoding."""
        return None if value is None else os.fsdecode(value)


def path_under(path_column: ColumnElement[str], directory: str) -> ColumnElement[bool]:
    """Match `directory` and every path below it, as a range condition that can use an index."""
    prefix = os.path.join(directory, "")
    prefix_successor = prefix[:-1] + chr(ord(os.sep) + 1)
    is_in_range = (path_column >= directory) & (path_column < prefix_successor)
    # The range also contains siblings such as `/trip-2`, which sort between `/trip` and `/trip/`.
    return is_in_range & ((path_column == directory) | (path_column >= prefix))


def path_under_any(path_column: ColumnElement[str], parents: Sequence[str]) -> ColumnElement[bool]:
    """Match the paths under any of the `parents` directories.

    The ORs form a balanced tree, because SQLite limits the depth of an expression to 1,000.
    """
    if not parents:
        return false()
    if len(parents) == 1:
        return path_under(path_column, parents[0])
    left = path_under_any(path_column, parents[::2])
    right = path_under_any(path_column, parents[1::2])
    return left.bool_op("OR")(right)


def in_ids(id_column: ColumnElement[int], ids: Iterable[SupportsInt]) -> ColumnElement[bool]:
    """Match any of `ids`. They are bound as one JSON array, so no parameter limit applies."""
    id_table = func.json_each(json.dumps([int(value) for value in ids]))
    return id_column.in_(select(column("value")).select_from(id_table))


def _define_foreign_key(name: str, parent_table: str, **options: Any) -> Column[int]:
    """Define a required reference to `parent_table.id`, with ON DELETE CASCADE."""
    foreign_key = ForeignKey(f"{parent_table}.id", ondelete="CASCADE")
    return Column(name, foreign_key, nullable=False, **options)


def _define_photo_pair() -> tuple[Column[int], Column[int]]:
    """Define the primary key of a table of photo pairs. The smaller id comes first."""
    return (
        _define_foreign_key("a", "photos", key="photo_id_a", primary_key=True),
        _define_foreign_key("b", "photos", key="photo_id_b", primary_key=True, index=True),
    )


# Batch migrations can alter a constraint only if it has a name.
metadata = MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)

# Directories and files

# The directories that the user registered for indexing.
root_directories = Table("folders", metadata, Column("path", PathBytes, primary_key=True))

# The `--exclude` patterns, by the directory that they apply to.
exclusions = Table(
    "exclusions",
    metadata,
    Column("folder", PathBytes, key="directory", primary_key=True),
    Column("pattern", PathBytes, primary_key=True),
)

# Every directory that a scan visited, including the root directories.
directories = Table(
    "directories",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("path", PathBytes, nullable=False, unique=True),
    # A hash of the listing. While it matches, the directory's rows in `files` are up to date.
    Column("fingerprint", LargeBinary),
    Column("mounted", Boolean, key="is_mount_point", nullable=False, default=False),
    Column("offline", Boolean, key="is_offline", nullable=False, default=False),
    Column("skipped", String, key="skip_reason"),  # Why it could not be listed.
)

files = Table(
    "files",
    metadata,
    Column("id", Integer, primary_key=True),
    _define_foreign_key("directory_id", "directories", index=True),
    Column("path", PathBytes, nullable=False, unique=True),
    Column("size", BigInteger, nullable=False),
    Column("modified", Float, key="mtime", nullable=False),
    Column("changed", Float, key="ctime", nullable=False),  # Unlike mtime, no tool can reset it.
    Column("pair", BigInteger, key="raw_pair_key"),  # Shared by a RAW file and its JPEG sibling.
    Column("pending", Boolean, key="is_pending", nullable=False),  # Queued to be read.
    Column("skipped", String, key="skip_reason"),  # Why it was not read.
    # Consecutive runs in which its decoder timed out or was killed.
    Column(
        "interrupted_decodes",
        Integer,
        key="interrupted_decode_count",
        nullable=False,
        server_default="0",
    ),
    Column("photo_id", ForeignKey("photos.id"), index=True),
    Column("taken", DateTime, key="taken_at", index=True),  # The capture time, else the mtime.
    Index("ix_files_pending", "mtime", sqlite_where=text("pending = 1")),
    Index("ix_files_skipped", "path", sqlite_where=text("skipped IS NOT NULL")),
    Index("ix_files_pair", "raw_pair_key", sqlite_where=text("pair IS NOT NULL")),
)

# Photos and embeddings. AUTOINCREMENT prevents the reuse of ids, which caches refer to.

photos = Table(
    "photos",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("digest", LargeBinary, nullable=False, unique=True),  # SHA-256 of the whole file.
    Column("format", String, nullable=False),
    Column("width", Integer, nullable=False),
    Column("height", Integer, nullable=False),
    Column("taken", DateTime, key="taken_at"),
    Column("camera", String, index=True),
    Column("frames", Integer, key="frame_count", nullable=False),
    Column("damaged", Boolean, key="is_damaged", nullable=False),
    Column("rating", Integer),
    Column("keywords", JSON, nullable=False),
    Column("place", JSON(none_as_null=True), key="location"),  # [latitude, longitude]
    Column("fields", Integer, key="metadata_field_count", nullable=False),
    Column("software", String),
    Column("seen_at", PathBytes, key="last_path", nullable=False),  # Where it was last read.
    sqlite_autoincrement=True,
)

encoders = Table(
    "encoders",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("source", String, nullable=False),  # A hub name, or a directory under models/.
    Column("local", Boolean, key="is_local", nullable=False),
    Column("revision", String, nullable=False),
    Column("variant", String, nullable=False),
    UniqueConstraint("revision", "variant"),
    sqlite_autoincrement=True,
)

vectors = Table(
    "vectors",
    metadata,
    Column("id", Integer, primary_key=True),
    _define_foreign_key("photo_id", "photos"),
    _define_foreign_key("encoder_id", "encoders"),
    Column("vector", LargeBinary, nullable=False),  # Little-endian float16.
    UniqueConstraint("photo_id", "encoder_id"),
    sqlite_autoincrement=True,
)

# The vectors that the encoder's student computed, which the second indexing stage replaces.
provisional_vectors = Table(
    "provisional_vectors",
    metadata,
    Column("photo_id", Integer, primary_key=True),
    Column("encoder_id", Integer, primary_key=True),
    ForeignKeyConstraint(
        ["photo_id", "encoder_id"], ["vectors.photo_id", "vectors.encoder_id"], ondelete="CASCADE"
    ),
    sqlite_with_rowid=False,
)

# A model is an encoder and an optional head.
models = Table(
    "models",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String, nullable=False, unique=True),
    _define_foreign_key("encoder_id", "encoders"),
    Column("head", String, key="head_directory"),  # Under models/.
    Column("trained", Boolean, key="is_trained", nullable=False),
    Column("note", String, nullable=False),
    Column("created", DateTime, key="created_at", nullable=False),
    sqlite_autoincrement=True,
)

# A stack of model assignments. The last row is active, and `models rollback` pops it.
roles = Table(
    "roles",
    metadata,
    Column("id", Integer, primary_key=True),
    _define_foreign_key("text", "models", key="text_model_id"),
    _define_foreign_key("photo", "models", key="photo_model_id"),
    _define_foreign_key("duplicates", "models", key="duplicates_model_id"),
    sqlite_autoincrement=True,
)

# The files of the vector index. Each covers the vector ids in (after_id, last_id].
segments = Table(
    "segments",
    metadata,
    _define_foreign_key("model_id", "models", primary_key=True),
    Column("after", Integer, key="after_id", primary_key=True),
    Column("last", Integer, key="last_id", nullable=False),
    Column("photos", Integer, key="photo_count", nullable=False),
    Column("checksum", String, nullable=False),
    Column("stale", Boolean, key="is_stale", nullable=False),
)

# User feedback and training data

marks = Table(
    "marks",
    metadata,
    Column("text", String, primary_key=True),
    _define_foreign_key("photo_id", "photos", primary_key=True, index=True),
    Column("right", Boolean, key="is_right", nullable=False),
)

pair_marks = Table(
    "pair_marks",
    metadata,
    *_define_photo_pair(),
    Column("same", Boolean, key="is_same", nullable=False),
    CheckConstraint("a < b", name="ordered"),
)

example_sets = Table(
    "example_sets",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", PathBytes, nullable=False),
    Column("source", String, nullable=False),  # "folders", "captions" or "pairs".
    Column("added", DateTime, key="added_at", nullable=False),
    Column("checksum", String, nullable=False),
    UniqueConstraint("name", "checksum"),
    sqlite_autoincrement=True,
)

# Each row labels a photo as a positive or negative for a text or for another photo.
examples = Table(
    "examples",
    metadata,
    Column("id", Integer, primary_key=True),
    _define_foreign_key("set_id", "example_sets", index=True),
    Column("text", String),
    Column(
        "other_id", ForeignKey("photos.id", ondelete="CASCADE"), key="other_photo_id", index=True
    ),
    _define_foreign_key("photo_id", "photos", index=True),
    Column("right", Boolean, key="is_positive", nullable=False),
)

# The example sets that each model was trained on.
model_example_sets = Table(
    "learnt",
    metadata,
    _define_foreign_key("model_id", "models", primary_key=True),
    _define_foreign_key("set_id", "example_sets", primary_key=True, index=True),
)

# A cache of the embeddings of training texts.
text_vectors = Table(
    "text_vectors",
    metadata,
    _define_foreign_key("encoder_id", "encoders", primary_key=True),
    Column("text", String, primary_key=True),
    Column("vector", LargeBinary, nullable=False),
)

# Caches of duplicate detection

# Photos whose neighbors under one encoder were all examined, down to the cosine `min_similarity`.
examined = Table(
    "examined",
    metadata,
    _define_foreign_key("photo_id", "photos", primary_key=True),
    _define_foreign_key("encoder_id", "encoders", primary_key=True),
    Column("reach", Float, key="min_similarity", nullable=False),
    Column("algorithm_version", Integer, nullable=False, server_default="0"),
)

# Neighbors whose thumbnails match, directly or transitively.
links = Table(
    "links",
    metadata,
    *_define_photo_pair(),
    Column("kind", String, nullable=False),
    Column("algorithm_version", Integer, nullable=False, server_default="0"),
    sqlite_with_rowid=False,
)

# The result of comparing two photos, and which of them is the better one to keep.
verdicts = Table(
    "verdicts",
    metadata,
    *_define_photo_pair(),
    Column("kind", String),
    Column("lead", Integer, key="preference", nullable=False),
    Column("why", String, key="reason", nullable=False),
    Column("algorithm_version", Integer, nullable=False, server_default="0"),
    sqlite_with_rowid=False,
)

# What each photo's file contains apart from its primary image: metadata and payloads.
inventories = Table(
    "inventories",
    metadata,
    _define_foreign_key("photo_id", "photos", primary_key=True),
    Column("algorithm_version", Integer, nullable=False),
    Column("content", LargeBinary, nullable=False),
)
