"""A file to which results are appended."""

from pathlib import Path

from gridcep.model.errors import ProgramError
from gridcep.state.disk import AppendFile

_UNAPPENDABLE = (".parquet", ".arrow", ".feather", ".gz", ".zst", ".bz2", ".tsv")
_ROTATE_BYTES = 64 * 2**20


class ResultFile:
    """Follows its path when the file is moved away. One of the server's own is rotated when it is large."""

    def __init__(self, path: Path, *, rotates: bool) -> None:
        if path.suffix.lower() in _UNAPPENDABLE or (path.exists() and not path.is_file()):
            raise ProgramError(f"serve cannot append to {path}. Use a regular file, of JSON lines or .csv.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = AppendFile(path)
        except OSError as error:
            raise ProgramError(f"Cannot write to {path}: {error.strerror}.") from None
        self.label = str(path)
        self.header = b""
        self._rotates = rotates
        # Those that were moved away, until they are synced.
        self._former: list[AppendFile] = []

    def check_header(self, header: bytes) -> None:
        found = self._file.first_line()
        if self._file.size and found != header.partition(b"\n")[0]:
            raise ProgramError(
                f"{self.label} has the columns {found[:200].decode(errors='replace')}, but the results have "
                f"{header.decode().strip()}. Use another file, or JSON lines."
            )

    def append(self, lines: bytes) -> None:
        self._file.append(lines if self._file.size else self.header + lines)

    def end_line(self) -> None:
        """Keeps our first line apart from what someone else wrote before it."""
        if self._file.size and self._file.read_from(self._file.size - 1) != b"\n":
            self._file.append(b"\n")

    def mark(self) -> int:
        path = self._file.path
        if self._rotates and self._file.size > _ROTATE_BYTES:
            path.replace(path.with_suffix(f".1{path.suffix}"))
        if self._file.moved:
            old, self._file = self._file, AppendFile(path)
            self._former.append(old)
        self.append(b"")
        return self._file.size

    def sync(self) -> None:
        """On any thread, but not during `mark`."""
        while self._former:
            self._former[-1].sync()
            self._former.pop().close()
        self._file.sync()

    def lines_since(self, mark: int) -> list[bytes]:
        return self._file.whole_lines_from(mark if mark <= self._file.size else 0)

    def close(self) -> None:
        for file in (*self._former, self._file):
            file.close()
