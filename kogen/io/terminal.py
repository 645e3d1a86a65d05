"""Makes text from files safe to print."""


def printable(text: str) -> str:
    """Control characters, which could rewrite a terminal's lines, become escapes."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
