"""Count each file's interrupted decodes, and queue the skipped files for another attempt."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column(
        "files", sa.Column("interrupted_decodes", sa.Integer(), nullable=False, server_default="0")
    )
    # Revision 0001 skipped some valid files permanently: decoder timeouts and malformed metadata.
    # Entries that the scan itself skipped, such as online-only files, have no ctime.
    op.execute("UPDATE files SET pending = 1 WHERE skipped IS NOT NULL AND changed != 0")
