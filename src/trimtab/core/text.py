"""Text that is safe to encode."""


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode and providers refuse, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
