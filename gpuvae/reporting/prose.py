"""Join words and sentences for reports and the terminal."""


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with its noun, whose default `plural` ends in s."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(filter(None, sentences))


def join_with_and(items: list[str]) -> str:
    """Join `items` as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def capitalize(text: str) -> str:
    """Return `text` with its first letter in upper case, and the others unchanged."""
    return text[:1].upper() + text[1:]
