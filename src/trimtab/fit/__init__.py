"""Fits a request to its model, and records what that changed. No I/O, and no clock.

`intent` says what is wanted and `capabilities` what the model takes. `fitting` runs the steps, each of which
writes its part of a `Draft`: `hosts`, `tools`, `reasoning`, `sampling`, `schemas` and `extra`. That is done
once for a set-up. `history`, `media` and `window` then see to the messages of each call.
"""

from trimtab.fit.capabilities import ModelCapabilities, Price
from trimtab.fit.draft import Fallback
from trimtab.fit.fitting import Fitted, fit, is_deviation, next_hosts
from trimtab.fit.hosts import host_slug
from trimtab.fit.intent import ANSWER_SETTINGS, OperationIntent, Profile, resolve_intent
from trimtab.fit.window import check_overflow

__all__ = [
    "ANSWER_SETTINGS",
    "Fallback",
    "Fitted",
    "ModelCapabilities",
    "OperationIntent",
    "Price",
    "Profile",
    "check_overflow",
    "fit",
    "host_slug",
    "is_deviation",
    "next_hosts",
    "resolve_intent",
]
