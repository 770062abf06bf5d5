"""Prompts that a server cuts without saying so."""

import re
from collections.abc import Sequence
from typing import Any

from trimtab.core.messages import Message, Text, ToolResult
from trimtab.core.model_errors import ContextOverflowError
from trimtab.core.response import Response
from trimtab.fit.capabilities import ModelCapabilities

_SMALLEST_WINDOW = 2048
_PIECE = r"""[0-9]{1,3}|[^\s0-9!-&(-/:-@\[-`{-~]+"""
_ADVICE = "Shorten it, or raise the window (for Ollama: OLLAMA_CONTEXT_LENGTH, or num_ctx in the Modelfile)."


def check_window(messages: Sequence[Message], capabilities: ModelCapabilities) -> None:
    """Refuse a prompt that the server is sure to cut."""
    window = capabilities.context_window
    if capabilities.cuts_prompt and window and (least := _least_tokens(messages)) > window:
        raise ContextOverflowError(
            f"The prompt has at least {least} tokens, and the server would cut it to {window}. {_ADVICE}",
            kind="invalid_request",
        )


def check_overflow(
    response: Response[Any], capabilities: ModelCapabilities, messages: Sequence[Message] = ()
) -> None:
    """Ollama cuts one long message to fill its window exactly, and drops old turns whole."""
    read = response.usage.input_tokens
    if not capabilities.cuts_prompt or not read:
        return
    window, least = capabilities.context_window, _least_tokens(messages)
    # The window is not known until the model has loaded, but people choose round ones.
    is_round = read >= _SMALLEST_WINDOW and (read % 1024 == 0 or read % 2000 == 0)
    is_full = read == window if window else is_round
    lost_turns = read < least and least > (window or _SMALLEST_WINDOW) // 4
    # A turn is dropped only if it does not fit in the room that is left, and has no more tokens than bytes.
    longest = max([len(repr(message.parts).encode()) for message in messages[:-1]], default=0)
    is_nearly_full = window is not None and 0 < window - read < min(longest, window // 8)
    if is_full or lost_turns or is_nearly_full:
        what = "and cut the rest" if is_full or lost_turns else f"of {window}, so may have dropped old turns"
        raise ContextOverflowError(
            f"The server read only {read} tokens of the prompt, {what}. {_ADVICE}",
            kind="rejected",
            delivery="completed",
            partial=response,
        )


def _least_tokens(messages: Sequence[Message]) -> int:
    """Tokenizers split text at spaces, punctuation and digits first, so each piece is at least one token."""
    parts = [part for message in messages for part in message.parts]
    texts = [part.text for part in parts if type(part) is Text]
    texts += [part.content for part in parts if type(part) is ToolResult]
    return len(re.findall(_PIECE, " ".join(texts)))
