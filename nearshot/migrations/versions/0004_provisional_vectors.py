"""Record which vectors a student model computed in the first indexing stage."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "provisional_vectors",
        sa.Column("photo_id", sa.Integer(), primary_key=True),
        sa.Column("encoder_id", sa.Integer(), primary_key=True),
        sa.ForeignKeyConstraint(
            ["photo_id", "encoder_id"],
            ["vectors.photo_id", "vectors.encoder_id"],
            name="fk_provisional_vectors_photo_id",
            ondelete="CASCADE",
        ),
        sqlite_with_rowid=False,
    )
