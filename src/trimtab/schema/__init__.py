"""Python types to JSON Schema, and JSON back to those types. Nothing here does I/O.

A type becomes one tree (`shapes`): a JSON Schema whose nodes also say how to build the Python value.
The model is sent that tree without the builders, and `validator` compiles the same tree into the decoder,
so what is promised and what is checked cannot drift apart. A part that is Pydantic's is left to Pydantic.

- From a type or function to a tree: `derive`, `shapes`, and under them `scopes`, `records`, `constraints`,
  `docstrings` and `pydantic_types`. A schema that is written by hand comes in by `handwritten`.
- From a model's text to a value: `jsontext`, then `validator` with `keywords`, and `mending` if that fails.
- From a schema to what a provider enforces: `projection`.
- From a value back to JSON: `values` for a tool's result, and `shown` for arguments that await approval.
"""
