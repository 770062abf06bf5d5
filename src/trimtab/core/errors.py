"""Every error that Trimtab raises. `ModelError` and `AnswerError` are defined in `model_errors`.

TrimtabError
    ConfigurationError          the set-up is wrong; nothing was sent
        UnknownModelError
        AmbiguousModelError
        NotConfiguredError
            MissingCredentialError
        MissingExtraError
        ToolDerivationError
    ModelError                  a model call failed
        ContextOverflowError
    AnswerError                 a reply holds no valid typed answer
    MessageFormatError          saved messages cannot be read
    InvalidValue                JSON that does not fit its type or schema
    ToolError                   raised by a tool, for the model to read
    StoreError                  the run store cannot be read or written
    RunError
        UnknownRunError
        RunBusyError
            WaitTimeoutError
        RunConflictError
        RequestChangedError
        StaleDecisionError
        NoAnswerError
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trimtab.core.routes import RouteRule


class TrimtabError(Exception):
    """The root of the tree. `code` is stable; the message is for people."""

    code = "error"

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the class with `args` alone, which fails for keyword-only fields.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ConfigurationError(TrimtabError):
    """The set-up is wrong, and nothing was sent."""

    code = "configuration"


class UnknownModelError(ConfigurationError):
    """No prefix, catalog entry or rule says where a model string goes."""

    code = "unknown_model"

    def __init__(
        self,
        message: str,
        *,
        model: object,
        rules_tried: Sequence[RouteRule] = (),
        catalog_searched: bool = False,
    ) -> None:
        super().__init__(message)
        self.model = model
        self.rules_tried = tuple(rules_tried)
        self.catalog_searched = catalog_searched


class AmbiguousModelError(ConfigurationError):
    """The catalog has several models of that name. Add the provider's prefix."""

    code = "ambiguous_model"

    def __init__(self, message: str, *, model: str, providers: Sequence[str]) -> None:
        super().__init__(message)
        self.model = model
        self.providers = tuple(providers)


class NotConfiguredError(ConfigurationError):
    """A provider lacks something that it needs, such as an address."""

    code = "not_configured"

    def __init__(self, message: str, *, provider: str, env_keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.provider = provider
        self.env_keys = tuple(env_keys)


class MissingCredentialError(NotConfiguredError):
    """No key was found for the provider."""


class MissingExtraError(ConfigurationError, ImportError):
    """A feature needs an optional package that is not installed."""

    code = "missing_extra"

    @classmethod
    def of(cls, extra: str, feature: str) -> MissingExtraError:
        """The error that says which extra `feature` needs, and how to install it."""
        return cls(
            f"{feature} needs Trimtab's {extra!r} extra, which is not installed. "
            f"Install Trimtab again with it. In a clone, that is: pip install '.[{extra}]'"
        )


class ToolDerivationError(ConfigurationError):
    """A function or type has no JSON Schema."""

    code = "tool_derivation"

    def __init__(self, message: str, *, function: str | None = None, parameter: str | None = None) -> None:
        super().__init__(message)
        self.function = function
        self.parameter = parameter


class MessageFormatError(TrimtabError):
    """Saved messages cannot be read."""

    code = "message_format"


class ToolError(TrimtabError):
    """Raise this in a tool for a definite failure. The model reads the message."""

    code = "tool_error"


class StoreError(TrimtabError):
    """The run store cannot be read or written."""

    code = "store_error"


class RunError(TrimtabError):
    """Something about one run, which `run_id` names."""

    code = "run_error"

    def __init__(self, message: str, *, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class UnknownRunError(RunError):
    """The store has no run of that id."""

    code = "unknown_run"


class RunBusyError(RunError):
    """Another thread or process is driving the run, or still running its tool."""

    code = "run_busy"


class WaitTimeoutError(RunBusyError, TimeoutError):
    """`Run.wait` gave up. The run goes on."""


class RunConflictError(RunError):
    """The id belongs to another run, or the run no longer fits what is asked of it."""

    code = "run_conflict"


class RequestChangedError(RunError):
    """A past request can no longer be built as it was sent."""

    code = "request_changed"
    plan: Any = None
    """The `Plan` that is built today."""


class StaleDecisionError(RunError):
    """The call or run has moved on, so the decision was not recorded."""

    code = "stale_decision"


class NoAnswerError(RunError):
    """`run.answer` was read from a run that has none."""

    code = "no_answer"
