import itertools

import pytest

from gridcep.connectors.files import input as file_input
from gridcep.connectors.files import survey


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def write(content, name=None):
        path = tmp_path / (name or f"file{next(numbers)}.csv")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few hundred rows behave as a file too large to sample whole or to sort unasked."""

    def use(size=512):
        monkeypatch.setattr(survey, "SAMPLE_BYTES", size)
        monkeypatch.setattr(survey, "BLOCK_BYTES", size)
        monkeypatch.setattr(file_input, "BLOCK_BYTES", size)
        monkeypatch.setattr(file_input, "_SMALL_BYTES", 0)

    return use
