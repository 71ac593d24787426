"""The encoding of data, programs and topologies alike: a form of Unicode, or else Windows-1252."""

import codecs
import json

from gridcep.model.errors import Place, ProgramError

WINDOWS = "cp1252"
# The `errors` of `bytes.decode` under which bytes that are not UTF-8 are read as WINDOWS.
OR_WINDOWS = "gridcep-windows"


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the byte order mark or the zeros in the first characters."""
    return json.detect_encoding(start).removesuffix("-sig")


def decode_text(data: bytes, file: str) -> str:
    try:
        return data.decode(encoding_of(data), OR_WINDOWS).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        place = Place(file, data.count(b"\n", 0, error.start) + 1)
        raise ProgramError("This line is not valid UTF-8. Save the file as UTF-8.", place) from None


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    # The last two bytes are far likelier to be damage than to be letters.
    if (
        not isinstance(error, UnicodeDecodeError)
        or error.encoding != "utf-8"
        or error.object[error.start] > 0xFD
    ):
        raise error
    try:
        return error.object[error.start : error.end].decode(WINDOWS), error.end
    except UnicodeDecodeError:
        raise error from None


codecs.register_error(OR_WINDOWS, _as_windows)
