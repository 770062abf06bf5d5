"""From the name after `local:` to a GGUF file on disk."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

from trimtab.core.errors import ConfigurationError, TrimtabError, UnknownModelError
from trimtab.core.model_errors import ModelError
from trimtab.core.process import replacing
from trimtab.local import STARTER

T = TypeVar("T")

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CONVERTER_VERSION = 1
"""Part of every cache key, so that a corrected converter does not meet its old output."""
# Four bits with K-quant mixing is llama.cpp's own default. After it, those that lose least for their size.
_PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q5_K_M", "Q5_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4"),
    *("Q6_K", "Q8_0", "F16", "FP16", "BF16"),
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.I)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix[^/]*\.dat|(^|[/.])imatrix\.gguf$", re.I)


class Source(NamedTuple):
    """A hub repository or a folder."""

    name: str
    files: list[str]
    fetch: Callable[[str], Path]


def locate(model: str, cache_dir: str | os.PathLike[str] | None) -> Path:
    """The GGUF file for a model's name, downloaded or converted if need be."""
    if cache_dir is None:
        import platformdirs

        cache_dir = platformdirs.user_cache_dir("trimtab")
    cache = Path(cache_dir).expanduser().absolute() / "models"
    try:
        return _checked(_find(model, cache))
    except OSError as error:
        raise ConfigurationError(
            f"Could not prepare local:{model}: {error}. Check that the model's files can be read, "
            f"and that {cache} can be written and has room; cache_dir= moves it."
        ) from error


def _find(model: str, cache: Path) -> Path:
    name, wanted = model, None
    if not os.path.exists(os.path.expanduser(model)) and (tagged := re.fullmatch(r"(..+):([^:]+)", model)):
        name, wanted = tagged.groups()
    path = Path(os.path.expanduser(name)).absolute()
    if path.is_file() and not wanted:
        return path
    if name and path.is_dir():
        files = sorted(file for file in path.iterdir() if file.is_file())
        stamp = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        source = Source(name, [file.name for file in files], path.joinpath)
        return _obtain(source, wanted, _entry(cache, path.name, stamp))
    if name.lower().endswith(".gguf") or not _REPOSITORY.fullmatch(name):
        raise UnknownModelError(
            f"{model!r} is not a hub repository, and there is no file at {path}. "
            f"Write local:path/to/model.gguf or local:owner/repository, as in {STARTER}.",
            model=f"local:{model}",
        )

    # The note of where a model ended up is what lets a later start do without the network.
    entry = _entry(cache, model, model)
    note = entry.with_suffix(".path")
    if note.is_file() and (known := cache / os.fsdecode(note.read_bytes())).is_file():
        return known
    found = _obtain(_repository(name), wanted, entry)
    cache.mkdir(parents=True, exist_ok=True)
    with replacing(str(note)) as file:
        file.write(os.fsencode(found.name if found.parent == cache else found))
    return found


def _entry(cache: Path, name: str, identity: object) -> Path:
    digest = hashlib.sha256(json.dumps([_CONVERTER_VERSION, identity]).encode()).hexdigest()[:16]
    return cache / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name)[:80]}-{digest}.gguf"


def _obtain(source: Source, wanted: str | None, converted: Path) -> Path:
    if models := gguf_models(source.files):
        return [source.fetch(file) for file in choose(source.name, models, wanted)][0]
    if wanted:
        raise ConfigurationError(
            f"{source.name} has no GGUF files to pick {wanted!r} from. Leave that part out."
        )
    if not converted.is_file():
        _convert(source, converted)
    return converted


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files in order, since a large one is split into shards."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file):
            models.setdefault(_SHARD.sub("", file), []).append(file)
    return models


def choose(source: str, models: dict[str, list[str]], wanted: str | None) -> list[str]:
    """The files of the model to run. `wanted` is a quantisation or a file's name."""
    if wanted is None and len(models) == 1:
        return next(iter(models.values()))
    for tag in [_SHARD.sub("", wanted)] if wanted else _PREFERRED:
        if tag in models:
            return models[tag]
        # Whole words only: F16 is not BF16, and Q6_K is not Q6_K_L.
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.I)
        found = [name for name in models if pattern.search(name)]
        if len(found) == 1:
            return models[found[0]]
        if found:
            raise _undecided(source, f"several {tag} models", found)
    raise _undecided(source, f"no {wanted!r} model" if wanted else "no usual quantisation", list(models))


def _undecided(source: str, problem: str, names: list[str]) -> ConfigurationError:
    return ConfigurationError(
        f"{source} has {problem}. Name one of its files, as in {f'local:{source}:{names[0]}'!r}. "
        f"It has: {', '.join(map(repr, names[:30]))}."
    )


def _convert(source: Source, target: Path) -> None:
    """The file appears whole or not at all. The system frees the lock of a process that is killed."""
    from filelock import FileLock

    from trimtab.local import granite

    files = granite.needed_files(source.name, source.files, source.fetch)
    paths = {file: source.fetch(file) for file in files}
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    with FileLock(target.with_suffix(".lock")):
        if target.is_file():
            return
        try:
            print(f"Converting {source.name} to GGUF, once.", file=sys.stderr)
            granite.convert(source.name, paths, partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _checked(path: Path) -> Path:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"GGUF"):
        return path
    if start.startswith(b"version https://git-lfs"):
        raise ConfigurationError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` beside it.")
    raise ConfigurationError(f"{path} is not a GGUF file. Name a GGUF file, or delete a damaged download.")


def _repository(name: str) -> Source:
    import huggingface_hub as hub

    info = _ask_hub(name, lambda: hub.model_info(name, timeout=30))

    def fetch(file: str) -> Path:
        # One revision for every file. The hub's client shows progress, resumes, and locks its own cache.
        return Path(_ask_hub(name, lambda: hub.hf_hub_download(name, file, revision=info.sha)))

    return Source(name, [file.rfilename for file in info.siblings or ()], fetch)


def _ask_hub(name: str, ask: Callable[[], T]) -> T:
    try:
        return ask()
    except Exception as error:  # Its HTTP library, and so the classes that it raises, differ by version.
        failure = _hub_failure(name, error)
    raise failure  # Outside the handler: the hub's error holds the request, with the user's token.


def _hub_failure(name: str, error: Exception) -> TrimtabError:
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if status in (401, 403, 404) or type(error).__name__ == "HFValidationError":
        return UnknownModelError(
            f"The model hub has no repository {name!r}, or will not let you read it. Check the spelling. "
            "If it is private or gated, accept its terms and set HF_TOKEN.",
            model=f"local:{name}",
        )
    if isinstance(error, OSError) and error.errno:
        return ConfigurationError(f"Could not save {name}: {error}. HF_HOME moves the download folder.")
    return ModelError(
        f"Could not download {name} from the model hub ({status or type(error).__name__}). "
        "The first use of a model needs the network, and HF_HUB_OFFLINE unset.",
        kind="unreachable",
        provider="local",
    )
