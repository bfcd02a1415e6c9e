"""Brings the database up to this release, by the numbered files in migrations/."""

from pathlib import Path

from space.control.db.database import Database
from space.model.errors import HostError

MIGRATIONS_DIR = Path(__file__).with_name("migrations")

_LOCK = 0x5350414345  # "SPACE"
_WITHIN_S = 3600


async def migrate(database: Database, directory: Path = MIGRATIONS_DIR) -> None:
    """All or nothing, and safe to run from several servers at once."""
    migrations: dict[int, Path] = {}
    for path in sorted(directory.glob("*.sql")):
        if (first := migrations.setdefault(int(path.name.partition("_")[0]), path)) != path:
            raise HostError(f"the migrations {first.name} and {path.name} have the same number")
    async with database.transaction() as connection:
        await connection.execute("SELECT pg_advisory_xact_lock($1)", _LOCK, timeout=_WITHIN_S)
        await connection.execute(
            """
            CREATE TABLE IF NOT EXISTS migrations (
                version    integer PRIMARY KEY,
                applied_at timestamptz NOT NULL DEFAULT now()
            )
            """
        )
        current = await connection.fetchval("SELECT coalesce(max(version), 0) FROM migrations")
        if current > max(migrations):
            raise HostError(f"the database has schema {current}, from a later release", hint="Upgrade Space.")
        for version, path in migrations.items():
            if version > current:
                await connection.execute(path.read_text(), timeout=_WITHIN_S)
                await connection.execute("INSERT INTO migrations (version) VALUES ($1)", version)
