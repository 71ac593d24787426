import io

import pyarrow as pa

import gridcep
from gridcep.connectors.files import input as file_input
from gridcep.formats import parallel
from gridcep.formats.writers import open_writer


def test_blocks_parsed_ahead_give_the_same_rows_and_rejects(tmp_path, monkeypatch, recwarn):
    odd = {700: '700,"two\nlines"\n', 1500: "1500,too,many\n"}
    rows = (odd.get(n % 2_000, f"{n},plain\n") for n in range(60_000))
    path = tmp_path / "long.csv"
    path.write_text("n,note\n" + "".join(rows))
    monkeypatch.setattr(parallel, "threads", lambda: 1)
    serial = gridcep.query("SELECT * FROM e", e=path)

    monkeypatch.setattr(parallel, "threads", lambda: 3)
    monkeypatch.setattr(file_input, "BLOCK_BYTES", 70_001)
    assert gridcep.query("SELECT * FROM e", e=path) == serial
    assert serial.num_rows == 59_970
    assert len({str(warning.message) for warning in recwarn}) == 1


def test_lines_formatted_on_several_threads_keep_their_order(monkeypatch):
    monkeypatch.setattr(parallel, "threads", lambda: 3)
    numbers, stream = pa.record_batch({"n": range(300_000)}), io.BytesIO()
    writer = open_writer("csv", stream, numbers.schema)
    writer.write(numbers)
    writer.close()
    assert stream.getvalue().split() == [b"n", *(b"%d" % n for n in range(300_000))]
