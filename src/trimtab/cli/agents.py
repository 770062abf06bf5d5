"""The user's code that a command names, as `module:name` or `path/to/file.py:name`: mostly, their agent."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from trimtab.cli.errors import message
from trimtab.core.errors import ConfigurationError

if TYPE_CHECKING:
    from trimtab.runs.agent import Agent


def load_agent(spec: str, store: str | None) -> Agent[Any]:
    """Without a name, the module's only agent."""
    from trimtab.runs.agent import Agent

    where, name = _split(spec)
    module = _import(where)
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if not name and len(agents) == 1:
        (name,) = agents
    found = getattr(module, name, None)
    if not isinstance(found, Agent):
        problem = f"{spec} is a {type(found).__name__}, not an Agent." if found else f"{spec} names no agent."
        choices = " or ".join(f"{where}:{key}" for key in agents)
        advice = f"Use {choices}." if agents else f"Define one in {where}: agent = trimtab.Agent(...)"
        raise ConfigurationError(f"{problem} {advice}")
    return found.using(store=store)


def load_type(spec: str) -> Any:
    where, name = _split(spec)
    if (found := getattr(_import(where), name, None)) is None:
        raise ConfigurationError(f"{where} has no class {name!r}. Write it as file.py:Class.")
    return found


def load_function(spec: str) -> Callable[..., object]:
    where, name = _split(spec)
    found: object = getattr(_import(where), name, None)
    if not callable(found):
        raise ConfigurationError(
            f"{spec} names no function. Write it as module:function or file.py:function."
        )
    return found


def make_context(spec: str | None, *run_id: str) -> object:
    """Like a worker's, the function takes nothing, or the run's id if there is one."""
    if not spec:
        return None
    if inspect.iscoroutinefunction(make := load_function(spec)):
        raise ConfigurationError(f"{spec} is async, which only a worker can await. Give a plain function.")
    try:
        inspect.signature(make).bind()
    except TypeError:
        make = partial(make, *run_id)
    except ValueError:  # Built-in types, such as dict, have no signature.
        pass
    try:
        return make()
    except Exception as error:
        raise _failure(spec, error) from error


def _split(spec: str) -> tuple[str, str]:
    where, colon, name = spec.rpartition(":")
    return (where, name) if colon and not name.endswith(".py") else (spec, "")


def _import(where: str) -> ModuleType:
    name, folder, is_file = where, os.getcwd(), where.endswith(".py")
    if is_file:
        if not os.path.isfile(where):
            raise ConfigurationError(f"There is no file {where}. Give its path from {os.getcwd()}.")
        name, folder = _module_of(where)
    if not all(part and "/" not in part for part in name.split(".")):
        raise ConfigurationError(f"{where!r} is not a module. Write module:agent or path/to/file.py:agent.")
    sys.path[:0] = [folder, os.getcwd()]
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f"There is no module {name!r} in {folder} or installed. "
                "Write module:agent or path/to/file.py:agent."
            ) from None
        raise _failure(f"Importing {where}", error) from error
    if is_file and os.path.realpath(getattr(module, "__file__", None) or "") != os.path.realpath(where):
        raise ConfigurationError(f"{where} has the name of another module, {name!r}. Rename the file.")
    return module


def _module_of(path: str) -> tuple[str, str]:
    """Its name and the folder to import it from. Within a package, relative imports then work."""
    folder, name = os.path.split(os.path.abspath(path).removesuffix(".py"))
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder):
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name.removesuffix(".__init__"), folder


def _failure(doing: str, error: BaseException) -> ConfigurationError:
    """A fault in the user's code, with the last line of theirs that ran."""
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__), "<")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not f.filename.startswith(ours) and "site-packages" not in f.filename]
    place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
    what = str(error) if isinstance(error, ConfigurationError) else message(error)
    return ConfigurationError(
        f"{doing} failed{place}: {type(error).__name__}: {what}\nSet TRIMTAB_DEBUG=1 for the traceback."
    )
