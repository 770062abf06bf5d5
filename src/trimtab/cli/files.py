"""Reading what users name, and writing so that a file is either whole or untouched."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from trimtab.core.errors import ConfigurationError

MAX_BYTES = 512 << 20


def label(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_bytes(path: str) -> bytes:
    """`-` is standard input."""
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
        if too_big or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ConfigurationError(f"{label(path)} is over {MAX_BYTES >> 20} MB. Split it into parts.")
    return data


def decode(data: bytes, path: str, advice: str, encoding: str = "UTF-8") -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ConfigurationError(f"{label(path)} cannot be read as {encoding}: {error}. {advice}") from None


def read_text(path: str, advice: str = "Save it as UTF-8.") -> str:
    return decode(read_bytes(path), path, advice)


def same_file(a: str, b: str) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()) if a == "-" else os.stat(a), os.stat(b))
    except OSError:
        return False


def check_writable(path: str) -> None:
    """For use before work that costs money."""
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
    draft = os.path.join(os.path.dirname(target), f".trimtab-{os.urandom(6).hex()}.tmp")
    kept = stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) and not private else None
    mode = 0o600 if private or kept is not None else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if kept is not None:
            os.chmod(draft, kept)
        os.replace(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
