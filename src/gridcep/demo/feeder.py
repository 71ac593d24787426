"""Generates the day: a reading a minute from each meter, some meters tampered with, and some dips."""

from importlib.resources import files

import numpy as np
import pyarrow as pa

from gridcep.model.time import DAY, HOUR, MINUTE, SECOND, parse_moment
from gridcep.model.types import TIMESTAMP

STREETS = ("mill-lane", "high-street", "quay-road")
METERS = 60
MIDNIGHT = parse_moment("2026-01-15")
# The part of the day in which most happens.
EVENING = (MIDNIGHT + 18 * HOUR, MIDNIGHT + 18 * HOUR + 20 * MINUTE)

_MINUTES = DAY // MINUTE
# Meter and minute of the day. A technician also opens covers, and leaves the voltage alone.
_TAMPERED = ((11, 137), (47, 1084), (25, 1091))
_SERVICED = ((3, 580), (4, 612), (38, 1088))
# First meter, number of meters, first minute, minutes, and the volts that they lose.
_DIPS = ((17, 3, 431, 4, 31), (56, 4, 1086, 6, 24))


def packaged(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def feeder_day(seed: int = 0) -> dict[str, pa.Table]:
    chance = np.random.default_rng(seed)
    minute, meter = np.meshgrid(np.arange(_MINUTES), np.arange(METERS), indexing="ij")
    # The voltage sags with the morning and evening load, and the more so towards the end of a street.
    load = 0.6 * np.exp(-(((minute - 450) / 70) ** 2)) + np.exp(-(((minute - 1110) / 110) ** 2))
    distance = meter % (METERS // len(STREETS)) / (METERS // len(STREETS))
    voltage = 234 - load * (4 + 8 * distance) + chance.normal(0, 0.9, minute.shape)
    for tampered, opened in _TAMPERED:
        voltage[opened + 1, tampered] = chance.uniform(120, 170)
    for first, count, start, minutes, lost in _DIPS:
        voltage[start : start + minutes, first : first + count] -= lost
    readings = _events(minute.ravel() * MINUTE + meter.ravel() * SECOND, meter.ravel())
    covers = np.array(sorted((*_TAMPERED, *_SERVICED), key=lambda opening: opening[1]))
    return {
        "Reading": readings.append_column("voltage", pa.array(voltage.ravel().round(1))),
        "CoverOpen": _events(covers[:, 1] * MINUTE + 20 * SECOND, covers[:, 0]),
    }


def _events(since_midnight: np.ndarray, meters: np.ndarray) -> pa.Table:
    names = pa.array([f"meter-{number + 1:02}" for number in range(METERS)])
    return pa.table(
        {
            "ts": pa.array(MIDNIGHT + since_midnight).cast(TIMESTAMP),
            "meter": names.take(meters),
            "place": pa.array(STREETS).take(meters * len(STREETS) // METERS),
        }
    )
