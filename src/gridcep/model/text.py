"""Users' text, made safe to show."""


def blanked(text: str) -> str:
    """With a space for each character that cannot be printed, so that positions stay as they are."""
    return "".join(character if character.isprintable() else " " for character in text)


def xml_text(text: str) -> str:
    """XML has no way to write most control characters."""
    from html import escape

    return escape(blanked(text))
