"""The last conversation of `ask`, in files that only its user can read.

Opening a store would slow every `ask`, and most are never continued. So messages first wait in a JSON file.
A streamed `ask -c` takes them into a conversation, in a store beside that file.
"""

import os
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from platformdirs import user_data_dir

from trimtab.cli import files, output
from trimtab.core.errors import ConfigurationError
from trimtab.core.messages import Message


class Stored(msgspec.Struct, frozen=True):
    """Messages that begin in the store. An older release expects a list, and so refuses this."""

    run: str
    """The last one that had a reply."""
    since: tuple[Message, ...] = ()


class Saved(msgspec.Struct, frozen=True):
    models: tuple[str, ...] = ()
    system: str | None = None
    base_urls: dict[str, str] = {}
    """Kept so that what was told to a private server does not go on to the provider's public one."""
    messages: tuple[Message, ...] | Stored = ()

    def plus(self, *new: Message) -> "Saved":
        old = self.messages
        return replace(
            self, messages=Stored(old.run, (*old.since, *new)) if isinstance(old, Stored) else (*old, *new)
        )

    def to_send(self) -> tuple[Message, ...]:
        """All that the next request holds. Old turns may have given way to a summary."""
        if not isinstance(self.messages, Stored):
            return self.messages
        from trimtab.runs.journal import Journal
        from trimtab.runs.store import RunStore

        stored = Journal.read(RunStore(store_path()).backend, self.messages.run)
        return (*stored.state.view.messages, *self.messages.since)


def store_path() -> str:
    """Never TRIMTAB_STORE, which other people may read."""
    return _path().removesuffix(".json") + ".db"


def _path() -> str:
    return os.path.join(user_data_dir("trimtab", appauthor=False), "conversation.json")


def load() -> Saved:
    try:
        with open(_path(), "rb") as file:
            saved = msgspec.json.decode(file.read(), type=Saved)
        if isinstance(saved.messages, Stored):
            os.stat(store_path())
        return saved
    except FileNotFoundError:
        raise ConfigurationError("There is no conversation to continue. Ask without --continue.") from None
    except ValueError as error:
        raise ConfigurationError(
            f"Cannot read the last conversation, in {_path()}: {error}. Ask without --continue."
        ) from None


def save(conversation: Saved) -> None:
    path = _path()
    try:
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with files.replacing(path, private=True) as file:
            file.write(msgspec.json.encode(conversation))
        for suffix in () if isinstance(conversation.messages, Stored) else ("", "-wal", "-shm"):
            with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is in use.
                os.remove(store_path() + suffix)
    except (OSError, UnicodeError) as error:
        output.warn(f"This reply cannot be continued, as {path} could not be written: {error}")
