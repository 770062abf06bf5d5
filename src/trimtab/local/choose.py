"""Which of a repository's GGUF files to run."""

import re
from collections.abc import Iterable

from trimtab.core.errors import ConfigurationError

# Four bits with K-quant mixing is llama.cpp's own default. After it, those that lose least for their size.
PREFERRED = (
    *("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q5_K_M", "Q5_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4"),
    *("Q6_K", "Q8_0", "F16", "FP16", "BF16"),
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.I)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix[^/]*\.dat|(^|[/.])imatrix\.gguf$", re.I)


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files in order, since a large one is split into shards."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file):
            models.setdefault(_SHARD.sub("", file), []).append(file)
    return models


def choose(source: str, models: dict[str, list[str]], wanted: str | None) -> list[str]:
    """`wanted` is a quantisation or a file's name."""
    if wanted is None and len(models) == 1:
        return next(iter(models.values()))
    for tag in [_SHARD.sub("", wanted)] if wanted else PREFERRED:
        if tag in models:
            return models[tag]
        # Whole words only: F16 is not BF16, and Q6_K is not Q6_K_L.
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.I)
        found = [name for name in models if pattern.search(name)]
        if len(found) == 1:
            return models[found[0]]
        if found:
            raise _ask(source, f"several {tag} models", found)
    raise _ask(source, f"no {wanted!r} model" if wanted else "no usual quantisation", list(models))


def _ask(source: str, problem: str, names: list[str]) -> ConfigurationError:
    return ConfigurationError(
        f"{source} has {problem}. Name one of its files, as in {f'local:{source}:{names[0]}'!r}. "
        f"It has: {', '.join(map(repr, names[:30]))}."
    )
