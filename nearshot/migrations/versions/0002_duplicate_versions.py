"""Version the cached duplicate results, and cache file inventories."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    # Version 0 matches no algorithm, so the existing rows are recomputed on demand.
    for table_name in ("examined", "links", "verdicts"):
        op.add_column(
            table_name,
            sa.Column("algorithm_version", sa.Integer(), nullable=False, server_default="0"),
        )
    op.create_table(
        "inventories",
        sa.Column("photo_id", sa.Integer(), nullable=False),
        sa.Column("algorithm_version", sa.Integer(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["photo_id"], ["photos.id"], name=op.f("fk_inventories_photo_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("photo_id"),
    )
