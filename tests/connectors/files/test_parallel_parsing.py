import gridcep
from gridcep.connectors.files import input as file_input
from gridcep.formats import delimited


def test_blocks_parsed_ahead_give_the_same_rows_and_rejects(tmp_path, monkeypatch, recwarn):
    odd = {700: '700,"two\nlines"\n', 1500: "1500,too,many\n"}
    rows = (odd.get(n % 2_000, f"{n},plain\n") for n in range(60_000))
    path = tmp_path / "long.csv"
    path.write_text("n,note\n" + "".join(rows))
    serial = gridcep.query("SELECT * FROM e", e=path)

    ahead, mapped_ahead = [], delimited._mapped_ahead
    monkeypatch.setattr(delimited, "_mapped_ahead", lambda *given: ahead.append(1) or mapped_ahead(*given))
    monkeypatch.setattr(delimited, "_is_worth_threads", lambda *_: True)
    monkeypatch.setattr(file_input, "BLOCK_BYTES", 70_001)
    assert gridcep.query("SELECT * FROM e", e=path) == serial
    assert ahead
    assert serial.num_rows == 59_970
    assert len({str(warning.message) for warning in recwarn}) == 1
