"""The examples of the language reference give the output shown under them."""

import io
import re
from pathlib import Path

import pyarrow.csv
import pytest

import gridcep
from gridcep.sql import lexer, limits
from tests.sql.programs import plan

DOCS = Path(__file__).resolve().parents[2] / "docs"
PAGE = (DOCS / "language.md").read_text()
EXAMPLES = {
    f"{name}-{number}": (re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1], *example)
    for name in ("language", "over", "joins")
    for page in [(DOCS / f"{name}.md").read_text()]
    for number, example in enumerate(re.findall(r"```sql\n(.*?)```(?:\n```csv\n(.*?)```)?", page, re.DOTALL))
}


@pytest.mark.parametrize(("given", "sql", "shown"), EXAMPLES.values(), ids=EXAMPLES)
def test_example(given, sql, shown, tmp_path):
    if "SELECT" not in sql:
        assert plan(sql).sources
        return
    (tmp_path / "readings.csv").write_text(given)
    result = gridcep.query(sql, readings=tmp_path / "readings.csv")
    assert result.num_rows
    if shown:
        expected = pyarrow.csv.read_csv(io.BytesIO(shown.encode())).to_pylist()
        assert result.num_rows == len(expected)
        assert all(row in result.to_pylist() for row in expected)


def test_the_page_states_the_limits_and_reserved_words():
    assert " ".join(sorted(lexer.RESERVED)) in PAGE
    for limit in (limits.PROGRAM_CHARACTERS, limits.TOKENS, limits.STATEMENTS, limits.NESTING):
        assert f"{limit:,} " in PAGE
