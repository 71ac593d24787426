from datetime import datetime

import numpy as np
import pytest

from gridcep.compute.calendar import Periods, from_wall, occurrences, to_wall
from gridcep.model.time import DAY, HOUR, MINUTE, Period, to_datetime, to_micros


def period_bounds(times, period, zone):
    periods = Periods(period, zone)
    numbers = periods.numbers(times)
    return periods.starts(numbers), periods.starts(numbers + 1)


@pytest.mark.parametrize("zone", ["Europe/Dublin", "Africa/Casablanca", "Pacific/Apia", "America/St_Johns"])
def test_wall_times_agree_with_the_standard_library(zone):
    times = np.random.default_rng(0).integers(-10 * 365 * 96, 80 * 365 * 96, 3000) * 15 * MINUTE
    walls = [to_micros(to_datetime(time, zone).replace(tzinfo=None)) for time in times.tolist()]
    assert to_wall(times, zone).tolist() == walls
    moments = [to_micros(to_datetime(time).replace(tzinfo=None), zone) for time in times.tolist()]
    assert from_wall(times, zone).tolist() == moments


@pytest.mark.parametrize("zone", ["Europe/Paris", "Australia/Lord_Howe", "America/St_Johns"])
def test_repeated_wall_times_agree_with_the_standard_library(zone):
    years = [to_micros(datetime(year, 1, 1)) for year in (1987, 2050)]
    walls = np.concatenate([year + np.arange(365 * DAY, step=30 * MINUTE) for year in years])
    clocks = [to_datetime(wall).replace(tzinfo=None) for wall in walls.tolist()]
    first, second = (np.array([to_micros(c.replace(fold=fold), zone) for c in clocks]) for fold in (0, 1))
    times, again = occurrences(walls, zone)
    assert again.any()
    assert (times == first).all() and (again == np.maximum(second - first, 0)).all()


@pytest.mark.parametrize(
    ("zone", "day"), [("Pacific/Apia", datetime(2011, 12, 29)), ("America/St_Johns", datetime(2006, 10, 28))]
)
def test_every_time_lies_inside_its_day_when_the_clocks_jump_over_midnight(zone, day):
    times = to_micros(day) + np.arange(3 * DAY, step=10 * MINUTE)
    starts, ends = period_bounds(times, Period(days=1), zone)
    assert ((starts <= times) & (times < ends)).all()
    assert np.unique(starts)[1:].tolist() == np.unique(ends)[:-1].tolist()


@pytest.mark.parametrize("zone", ["Asia/Kolkata", "Asia/Kathmandu", "Australia/Adelaide"])
def test_hours_start_on_the_local_hour(zone):
    starts, _ = period_bounds(np.array([to_micros(datetime(2026, 1, 5, 9, 50), zone)]), Period(HOUR), zone)
    assert starts.tolist() == [to_micros(datetime(2026, 1, 5, 9), zone)]
