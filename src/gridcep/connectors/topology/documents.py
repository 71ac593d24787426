"""Reads YAML or JSON into entries that know their line and column."""

import json
import re
from dataclasses import replace
from pathlib import Path

from gridcep.connectors.text import read_text
from gridcep.model.document import Entry
from gridcep.model.errors import Document, Place, ProgramError

MAX_DEPTH = 40

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\]]|[^\s,:{}\[\]"]+')
_SURROGATE = re.compile("[\ud800-\udfff]")
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def read_document(path: Path, named_at: Place | None = None) -> Entry:
    text = read_text(path, named_at).replace("\r\n", "\n").replace("\r", "\n")
    return parse_document(text.replace("\N{NO-BREAK SPACE}", " "), str(path))


def parse_document(text: str, file: str) -> Entry:
    document = Document(file, text)
    tree = _Tree(document)
    if file.casefold().endswith(".json") and text.strip():
        _read_json(tree)
    else:
        _read_yaml(tree)
    if tree.root is None or tree.root.value is None:
        raise ProgramError("The file is empty.", Place(file))
    return tree.root


class _Tree:
    """Grows by one value at a time, in the order of the text."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.root: Entry | None = None
        self._open: list[Entry] = []
        self._key: Entry | None = None

    def add(self, entry: Entry) -> None:
        parent = self._open[-1].value if self._open else None
        if isinstance(parent, list):
            parent.append(entry)
        elif not isinstance(parent, dict):
            if self.root is not None and entry.value is not None:
                raise entry.error("A second document starts here; the file may hold only one.")
            self.root = self.root or entry
        elif self._key is None:
            if entry.text() in parent:
                raise entry.error(f'"{entry.text()}" is given twice.')
            self._key = entry
        else:
            entry.key, self._key = self._key, None
            parent[entry.key.text()] = entry

    def open(self, entry: Entry) -> None:
        if len(self._open) >= MAX_DEPTH:
            raise entry.error(f"This is nested more than {MAX_DEPTH} levels deep.")
        self.add(entry)
        self._open.append(entry)

    def close(self) -> None:
        values = self._open.pop().value
        if isinstance(values, dict) and "<<" in values:
            for merged in values.pop("<<").items():
                for name, entry in merged.mapping().items():
                    values.setdefault(name, entry)


def _read_json(tree: _Tree) -> None:
    document = tree.document
    try:
        json.loads(document.text, parse_int=str)
    except json.JSONDecodeError as error:
        message = f"This is not valid JSON: {error.msg}.{_hint(document, error.pos)}"
        raise ProgramError(message, document.place(error.pos)) from None
    except RecursionError:
        raise ProgramError(f"This is nested more than {MAX_DEPTH} levels deep.", document.place(0)) from None
    for found in _JSON_TOKEN.finditer(document.text):
        token = found[0]
        if token in "{[":
            tree.open(Entry({} if token == "{" else [], document, found.start()))
        elif token in "}]":
            tree.close()
        else:
            value = _SURROGATE.sub("\ufffd", json.loads(token)) if token[0] == '"' else token
            tree.add(Entry(None if token == "null" else value, document, found.start(), len(token)))


def _read_yaml(tree: _Tree) -> None:
    import yaml

    document = tree.document
    anchors: dict[str | None, Entry] = {}
    try:
        for event in yaml.parse(document.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            assert event.start_mark and event.end_mark
            start = event.start_mark.index
            if isinstance(event, yaml.CollectionEndEvent):
                tree.close()
            elif isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = Entry(
                    {} if isinstance(event, yaml.MappingStartEvent) else [], document, start
                )
                tree.open(anchors[event.anchor])
            elif isinstance(event, yaml.ScalarEvent):
                value = None if not event.style and event.value in _YAML_NULLS else event.value
                anchors[event.anchor] = Entry(value, document, start, event.end_mark.index - start)
                tree.add(anchors[event.anchor])
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise ProgramError(f'There is no anchor "{event.anchor}".', document.place(start))
                tree.add(replace(anchors[event.anchor], key=None))
    except yaml.MarkedYAMLError as error:
        offset = error.problem_mark.index if error.problem_mark else 0
        message = f"This is not valid YAML: {error.problem}.{_hint(document, offset)}"
        raise ProgramError(message, document.place(offset)) from None
    except yaml.YAMLError:
        raise ProgramError("This is not text in YAML or JSON.", Place(document.file)) from None


def _hint(document: Document, offset: int) -> str:
    """The likely cause of a syntax error."""
    before, rest = document.text[:offset], document.text[offset:]
    if rest.startswith("```"):
        return " Remove the lines with ```."
    if rest.startswith(("//", "/*", "#")):
        return " JSON has no comments; YAML has them, after #."
    if rest.startswith(("}", "]")) and before.rstrip().endswith(","):
        return " Remove the comma before this."
    return " Indent with spaces, not tabs." if rest.startswith("\t") else ""
