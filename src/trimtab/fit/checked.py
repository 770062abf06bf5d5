"""Catches slips in the settings, profiles and overrides that a user typed, so that none is ignored."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from trimtab.core.errors import ConfigurationError
from trimtab.core.hints import did_you_mean, nearest
from trimtab.providers.registry import PROVIDERS
from trimtab.routing.resolve import likely_provider

T = TypeVar("T")


def checked(data: Any, cls: type[T], path: str = "") -> T:
    """`data` as a `cls`. Raises ValueError, also for the unknown keys that a stored struct must tolerate."""
    _check_names(data, cls, path)
    try:
        return msgspec.convert(data, cls)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$")
        place = (path + where.rstrip("`")).lstrip(".")
        raise ValueError(f"{place}: {problem}." if place else f"{problem}.") from None


def suggestion(word: str, known: Collection[str]) -> str:
    return f"{did_you_mean(word, known, 0.5)}The choices are: {', '.join(known)}."


def _check_names(data: Any, annotation: Any, path: str) -> None:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        if isinstance(data, str) and isinstance(arguments[0], str) and data not in arguments:
            raise ValueError(f"{path} cannot be {data!r}. {suggestion(data, arguments)}")
    elif origin is dict:
        for key, value in data.items() if isinstance(data, Mapping) else ():
            # Each on its own, as msgspec's paths leave out a mapping's keys.
            checked(value, arguments[1], f'{path}."{key}"')
    elif origin is tuple:
        for item in data if isinstance(data, list | tuple) else ():
            _check_names(item, arguments[0], path)
    elif origin is not None:
        for member in arguments:
            _check_names(data, member, path)
    elif isinstance(data, Mapping) and hasattr(annotation, "__struct_fields__"):
        fields = {k: v for base in reversed(annotation.__mro__[:-2]) for k, v in base.__annotations__.items()}
        for key, value in data.items():
            if key not in fields:
                place = f" in {path}" if path else ""
                # In TOML, [models.grok-4.7] is the table `7` inside the model `grok-4`.
                is_split = path.endswith('"') and str(key)[:1].isdigit()
                advice = "A name with a dot needs quotes." if is_split else suggestion(str(key), fields)
                raise ValueError(f"Unknown key {key!r}{place}. {advice}")
            _check_names(value, fields[key], f"{path}.{key}".lstrip("."))


def check_model_names(names: Collection[str], provider: str, model: str, where: str) -> None:
    """Raise if no name is this model's, and one is plainly meant to be.

    That shows only beside a call, since a name like `openai/gpt-oss-120b` is a whole model id at Groq.
    """
    exact = f"{provider}:{model}"
    if exact in names or model in names:
        return
    for name in names:
        if _is_meant_for(name, provider, model):
            raise ConfigurationError(
                f"{name!r} in {where} does not match {exact}. Write {exact!r}. If it is meant for another "
                "model, put that model's provider and a colon before its exact id."
            )


def _is_meant_for(name: str, provider: str, model: str) -> bool:
    if "*" in name:
        from fnmatch import fnmatchcase

        return fnmatchcase(model, name) or fnmatchcase(f"{provider}:{model}", name)
    name, wanted = name.strip().lower(), model.lower()
    if name.rstrip(":/") in (provider, wanted):
        return True
    head, tail = [*map(str.strip, re.split("[:/]", name, maxsplit=1)), ""][:2]
    if tail != wanted:
        return False
    head = head.replace("_", "-")
    if head == provider:
        return True
    # A user's own row is often named after the provider that it copies, as in openai-eu.
    return head not in PROVIDERS and provider not in head and likely_provider(head, PROVIDERS) == provider


def check_provider_names(names: Collection[str], present: Collection[str]) -> None:
    """Raise for a `[providers]` section that misspells one of `present`: a call's provider and its hosts."""
    for name in names:
        lowered = name.lower()
        if lowered in present or lowered in PROVIDERS:
            continue
        # A longer name may be a variant, such as another model's deepinfra/turbo.
        others = [each for each in present if each not in lowered and "/" not in each]
        exact = lowered.strip().replace("_", "-").partition(":")[0]
        if meant := exact if exact in present else nearest(lowered, others, 0.82):
            raise ConfigurationError(
                f"[providers.{name}] in the profile is no provider or host. Did you mean {meant!r}?"
            )
