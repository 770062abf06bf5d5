"""Test agents offline: a scripted model, recorded calls, and a pytest fixture that isolates both."""

from trimtab.testing.recording import Recording
from trimtab.testing.scripted import ScriptedModel, answer, call, refusal

__all__ = ["Recording", "ScriptedModel", "answer", "call", "refusal"]
