"""`local:` models: llama.cpp as a child process, with no key and no server to install."""
