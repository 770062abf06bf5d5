"""`local:` models: llama.cpp as a child process, with no key and no server to install."""

STARTER = "local:ibm-granite/granite-4.0-350m"
"""What messages suggest to someone who has no model in mind. It is small, and calls tools."""
