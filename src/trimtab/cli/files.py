"""Reading what users name, and writing so that a file is either whole or untouched."""

import codecs
import io
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from trimtab.cli import output
from trimtab.core import process
from trimtab.core.errors import ConfigurationError

MAX_BYTES = 512 << 20
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "UTF-8",
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_PATIENCE_SECONDS = 2
_WAITING = "Waiting for standard input to end. If there is none to give, add < /dev/null (on Windows, < NUL)."


def label(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_bytes(path: str) -> bytes:
    """A whole file. `-` is standard input, which a parent process may have left open by mistake."""
    if path != "-":
        return _read(path, path)
    reminder = threading.Timer(_PATIENCE_SECONDS, output.note, [_WAITING])
    reminder.daemon = True
    reminder.start()
    try:
        return _read(sys.stdin.fileno(), path)
    finally:
        reminder.cancel()


def _read(source: str | int, path: str) -> bytes:
    with open(source, "rb", closefd=path != "-") as file:
        too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
        if too_big or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ConfigurationError(f"{label(path)} is over {MAX_BYTES >> 20} MB. Split it into parts.")
    return data


def declared_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark names."""
    return next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)


def decode(data: bytes, path: str, advice: str, encoding: str = "UTF-8") -> str:
    """The text, in the encoding that it declares or else in `encoding`. Nothing is guessed."""
    encoding = declared_encoding(data) or encoding
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ConfigurationError(f"{label(path)} cannot be read as {encoding}: {error}. {advice}") from None


def as_utf8(data: bytes, path: str, advice: str, encoding: str) -> bytes:
    """The same text in UTF-8. If it is that already, it is checked a piece at a time and not copied."""
    if (declared_encoding(data) or encoding).upper() == "UTF-8":
        with suppress(UnicodeError):
            pieces = io.TextIOWrapper(io.BytesIO(data), "utf-8")
            while pieces.read(1 << 20):
                pass
            return data
    return decode(data, path, advice, encoding).encode()


def read_text(path: str, advice: str = "Save it as UTF-8.") -> str:
    return decode(read_bytes(path), path, advice)


def same_file(a: str, b: str) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()) if a == "-" else os.stat(a), os.stat(b))
    except OSError:
        return False


def check_writable(path: str) -> None:
    """Refuse a path that could not be written, before any work that costs money."""
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or not os.path.basename(path):
        raise ConfigurationError(f"{path!r} is not a file's name. Name a file, as in -o out.csv.")
    if not _is_stream(path) and not os.path.isdir(folder):
        raise ConfigurationError(f"Cannot write {path}: there is no folder {folder}. Make it first.")
    needed = [path] if _is_stream(path) else [folder, path] if os.path.exists(path) else [folder]
    if not all(os.access(each, os.W_OK) for each in needed):
        raise ConfigurationError(f"Cannot write {path}: permission denied. Name another file.")


def _is_stream(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


@contextmanager
def replacing(path: str, *, private: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is complete."""
    if _is_stream(path):
        with open(path, "wb") as stream:
            yield stream
        return
    target = os.path.realpath(path)
    kept = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) and not private else None
    with process.replacing(target, 0o600 if private or kept is not None else 0o666) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        if kept is not None:
            os.chmod(file.name, kept)
