"""Where runs are kept. `protocol` says what a store promises; `open_store` picks one."""

import os
import re

from trimtab.core.errors import ConfigurationError, MissingExtraError
from trimtab.runs.stores.protocol import Store

# What was surely not meant as a file name: a URL, login or libpq string, whole or mistyped.
_NOT_A_PATH = r"""(?ix) .*:// | [\w+.-]{2,}:/ | (postgres\w*|sqlite3?|file)(:|//) | :?memory: | :memory
    | .+:[^\\/]*@ | (.*\s)?(host|dbname)="""


def open_store(spec: str | os.PathLike[str] | None = None) -> Store:
    """Open a SQLite file, `":memory:"` (a new store each time) or a `postgresql://` URL.

    None means `TRIMTAB_STORE`, else one file in the user's data folder. A process has one store
    object for each file or URL, and a file is created by the first write.
    """
    if spec is None:
        spec = os.environ.get("TRIMTAB_STORE", "").strip() or _default_path()
    text = os.fspath(spec) if isinstance(spec, os.PathLike) else spec
    if text == ":memory:":
        from trimtab.runs.stores.memory import MemoryStore

        return MemoryStore()
    if isinstance(text, str) and text.strip().startswith(("postgresql://", "postgres://")):
        try:
            from trimtab.runs.stores.postgres import PostgresStore
        except ImportError as error:
            raise MissingExtraError.of("postgres", "A PostgreSQL store") from error
        return PostgresStore.at(text.strip())
    if not isinstance(text, str) or not text.strip() or "\0" in text or re.match(_NOT_A_PATH, text.strip()):
        raise ConfigurationError(
            f"{_opening(text)} does not name a store. Give the path of a SQLite file such as 'runs.db', "
            "':memory:', or a URL that begins with postgresql://"
        )
    from trimtab.runs.stores.sqlite import SqliteStore

    return SqliteStore.at(os.path.realpath(os.path.expanduser(text)))


def _default_path() -> str:
    from platformdirs import user_data_dir

    return os.path.join(user_data_dir("trimtab", appauthor=False), "runs.db")


def _opening(spec: object) -> str:
    """Enough to recognise a mistyped value by. The rest may hold a password."""
    if not isinstance(spec, str):
        return f"A value of type {type(spec).__name__}"
    return f"The value that begins {re.split(r'(?<=.[:/=])', spec, maxsplit=1)[0][:40]!r}"
