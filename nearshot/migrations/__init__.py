"""Alembic revisions of the catalog schema, applied when a library is opened."""

from pathlib import Path

from sqlalchemy import Connection

from nearshot.errors import NearshotError

HEAD_REVISION = "0003"
"""The newest revision. With this constant, opening a current catalog does not import Alembic."""


def upgrade_catalog(connection: Connection, library_directory: Path) -> bool:
    """Migrate the catalog to `HEAD_REVISION` in one transaction.

    Returns:
        Whether any migration ran.

    Raises:
        NearshotError: The catalog has a revision from a newer release. It is left unchanged.
    """
    revision = get_revision(connection)
    if revision == HEAD_REVISION:
        return False

    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "nearshot:migrations")
    scripts = ScriptDirectory.from_config(config).walk_revisions()
    supported_revisions = {script.revision for script in scripts}
    if revision is not None and revision not in supported_revisions:
        raise NearshotError(
            f"The library at {library_directory} was written by a newer nearshot (catalog revision "
            f"{revision}; this release supports {HEAD_REVISION}). Upgrade nearshot to open it."
        )
    # Batch mode drops and recreates a table, which would cascade to the rows that reference it.
    connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    command.upgrade(config, "head")
    connection.commit()
    connection.exec_driver_sql("PRAGMA foreign_keys = ON")
    return True


def get_revision(connection: Connection) -> str | None:
    """Return the catalog's revision, or None for a new catalog."""
    if not connection.dialect.has_table(connection, "alembic_version"):
        return None
    return connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
