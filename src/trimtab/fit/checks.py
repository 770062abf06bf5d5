"""Prompts that a model would not see whole: attachments that it cannot take, and text that is cut."""

import re
from collections.abc import Sequence
from typing import Any

from trimtab.core.errors import ContextOverflowError, ModelError
from trimtab.core.messages import Attachment, Message, Text, ToolResult
from trimtab.core.response import Response
from trimtab.fit.capabilities import ModelCapabilities

_SMALLEST_WINDOW = 2048
_PIECE = r"""[0-9]{1,3}|[^\s0-9!-&(-/:-@\[-`{-~]+"""
_ADVICE = "Shorten it, or raise the window (for Ollama: OLLAMA_CONTEXT_LENGTH, or num_ctx in the Modelfile)."


def check_messages(messages: Sequence[Message], capabilities: ModelCapabilities) -> None:
    if (taken := capabilities.attachments) is not None:
        for message in messages:
            for part in message.parts:
                if type(part) is Text:
                    continue
                if type(part) is Attachment:
                    _check_attachment(part, taken)
                elif type(part) is ToolResult:
                    for attachment in part.attachments:
                        _check_attachment(attachment, taken)
    window = capabilities.context_window
    if capabilities.cuts_prompt and window and (least := _least_tokens(messages)) > window:
        raise ContextOverflowError(
            f"The prompt has at least {least} tokens, and the server would cut it to {window}. {_ADVICE}",
            kind="invalid_request",
        )


def _check_attachment(attachment: Attachment, taken: Sequence[str]) -> None:
    if attachment.data is not None and attachment.media_type.startswith(("text/", "application/json")):
        return  # It is sent as text.
    kind = attachment.media_type.partition("/")[0].lower()
    if (kind if kind in ("image", "audio", "video") else "file") not in taken:
        name = f" {attachment.name!r}" if attachment.name else ""
        raise ModelError(
            f"The model cannot take the {attachment.media_type} attachment{name}: it reads only "
            f"{', '.join(('text', *taken))}. Choose another model, or leave the attachment out.",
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
    if is_full or lost_turns:
        raise ContextOverflowError(
            f"The server read only {read} tokens of the prompt, and cut the rest. {_ADVICE}",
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
