"""Escaping of untrusted text for terminal output."""


def escape_line(text: str) -> str:
    """Return `text` with each non-printable character escaped, so that it cannot contain a control sequence."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_text(text: str) -> str:
    """Apply `escape_line` to each line of `text`, and keep the line feeds."""
    return "\n".join(map(escape_line, text.split("\n")))
