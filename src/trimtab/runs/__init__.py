"""Agents: a pure state machine over an append-only log, thin drivers, and stores."""
