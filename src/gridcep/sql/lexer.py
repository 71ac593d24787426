"""Text to tokens."""

import re

from gridcep.model.encodings import decode_text
from gridcep.model.errors import Document, Place, ProgramError
from gridcep.sql import limits
from gridcep.sql.syntax import Node

END = "$END"
SYMBOL = "SYMBOL"
# A word that cannot be a name.
KEYWORD = "KEYWORD"
RESERVED = frozenset(
    {"AND", "AS", "CREATE", "FROM", "HAVING", "JOIN", "MATCH_RECOGNIZE", "NOT", "OR", "SELECT", "UNION"}
    | {"THEN", "WHEN", "WHERE"}
)

_TOKEN = re.compile(
    r"""(?:[\s\ufeff\u200b]+|--[^\n]*|/\*.*?\*/)*+
    (?:(?P<NAME>[^\W\d]\w*)
      |(?P<NUMBER>(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      |(?P<STRING>'(?:[^']|'')*+')
      |(?P<QUOTED>"(?:[^"\n]|"")*+"|`(?:[^`\n]|``)*+`)
      |(?P<SYMBOL><>|!=|<=|>=|=>|->|::|\|\||\{-|-\}|(?!/\*)[-+*/%=<>()\[\]{},.;:|?^$~]|&(?!&))
      |(?P<END>\Z)
      |(?P<STRAY>.))""",
    re.VERBOSE | re.DOTALL,
)
_STRAYS = {
    "'": "This text has no closing quote.",
    '"': "This name has no closing quote on its line.",
    "`": "This name has no closing backtick on its line.",
    "/": "This comment has no closing */.",
    "#": "A comment starts with --.",
    "&": "Write AND.",
    "!": "Write NOT, or <> for unequal.",
    "\0": "This is not plain text. Save the file as UTF-8.",
    **dict.fromkeys("\u2018\u2019\u201a\u00b4", "This is a typographic quote. Write ' around text."),
    **dict.fromkeys(
        "\u201c\u201d\u201e", "This is a typographic quote. Write ' around text, \" around a name."
    ),
    **dict.fromkeys("\u2013\u2014\u2212", "This is a typographic dash. Write -."),
    "\u2264": "Write <=.",
    "\u2265": "Write >=.",
    "\u2260": "Write <>.",
}


def document(content: str | bytes, file: str) -> Document:
    text = content if isinstance(content, str) else decode_text(content, file)
    if len(text) > limits.PROGRAM_CHARACTERS:
        raise ProgramError(
            f"A program may have {limits.PROGRAM_CHARACTERS:,} characters, and this one has more.",
            Place(file),
        )
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ProgramError("The program is not valid Unicode. Save it as UTF-8.", Place(file))
    return Document(file, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def tokenize(source: Document) -> list[Node]:
    """The last token is END."""
    tokens: list[Node] = []
    for match in _TOKEN.finditer(source.text):
        kind = match.lastgroup
        if kind is None or kind == "END":
            break
        start, end = match.span(kind)
        token = Node(kind, source, start, end, match[kind])
        if kind == "NAME":
            if token.text.upper() in RESERVED and not (tokens and tokens[-1].source == "."):
                token.kind = KEYWORD
        elif kind in ("STRING", "QUOTED"):
            quote = token.text[0]
            token.text = token.text[1:-1].replace(quote * 2, quote)
        elif kind == "STRAY":
            raise token.error(_STRAYS.get(token.text, f"The character {token.text!r} has no meaning here."))
        if len(tokens) == limits.TOKENS:
            raise token.error(f"A program may have {limits.TOKENS:,} words and signs, and this one has more.")
        tokens.append(token)
    last = tokens[-1].end if tokens else 0
    return [*tokens, Node(END, source, last, last)]
