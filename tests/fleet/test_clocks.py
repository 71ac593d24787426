"""What a server makes of its devices' clocks: faults, batch uploads, silence, and the memory for all that."""

import json
from collections import Counter

import pytest

import gridcep
from gridcep.cli.live_options import table_readers
from gridcep.fleet import devices
from gridcep.formats.options import ReadOptions
from gridcep.node import device_feeder
from tests.fleet.fleets import RULES, TUMBLE, rows
from tests.fleet.topics import Topics
from tests.runtime.live.rig import at, route
from tests.services import wait_until

METERS = [f"m{number}" for number in range(9)]
SUMS = RULES["Sums"]
FEEDERS = RULES["Feeders"]
SILENT = "SELECT meter, detection_time() AS ts FROM SILENCE OF R PARTITION BY meter FOR 10 SECONDS"
TAMPER = """SELECT * FROM R MATCH_RECOGNIZE (PARTITION BY meter ORDER BY ts MEASURES B.ts AS ts
    PATTERN (A X*? B) WITHIN INTERVAL '5' SECOND DEFINE A AS v = 1, B AS v = 2)"""
DECLARED_OR_NOT = pytest.mark.parametrize("options", ["", "PRODUCER meter"])


def app(options, **rules):
    queries = "".join(f"CREATE STREAM {name} AS {text};\n" for name, text in rules.items())
    return f"CREATE STREAM R (ts TIMESTAMP, meter TEXT, feeder TEXT, v BIGINT) TIME ts {options};\n{queries}"


def reading(second, meter, v=1):
    return {"ts": at(second), "meter": meter, "feeder": "f", "v": v}


def results(rig, query):
    """With times in seconds, also those before the start."""
    return [next(iter(rows([dict(enumerate(row))]))) for row in rig.results(query)]


def report(rig, seconds, meters=METERS, errors=None, v=1):
    """`errors` has the seconds by which some clocks are ahead."""
    for second in seconds:
        rig.go_to(second)
        rig.send("R", *(reading(second + (errors or {}).get(meter, 0), meter, v) for meter in meters))


@DECLARED_OR_NOT
@pytest.mark.parametrize("restart", ["crash", "stop"])
def test_a_rule_reads_each_clock_fault_once(make_rig, options, restart):
    rig = make_rig(
        app(
            options,
            Silent=SILENT,
            Faults="SELECT stream, device, fault, round(seconds) AS s FROM ClockFaults",
        )
    )
    errors = {"m0": 600, "m4": -45, "m5": 2, "m6": -2}
    report(rig, range(10), errors=errors)
    wanted = [("R", "m0", "ahead", 600), ("R", "m4", "behind", 45)]
    assert sorted(results(rig, "Faults")) == wanted
    getattr(rig, restart)()
    report(rig.start(), range(10, 20), errors=errors)
    report(rig, range(20, 25), errors=errors | {"m4": 0})
    assert sorted(results(rig, "Faults")) == [*wanted, ("R", "m4", "recovered", 0)]
    clocks = rig.status()["clocks"]["R"]
    assert (clocks["ahead"], clocks["behind"]) == (1, 0)
    assert clocks["faults"] == [{"device": "m0", "fault": "ahead", "seconds": 600}]


def test_a_window_over_clock_faults_closes(make_rig):
    counted = f"""SELECT fault, count(*) AS n FROM {TUMBLE % ("ClockFaults", 20)}
        GROUP BY fault, window_start, window_end"""
    rig = make_rig(app("", Silent=SILENT, Counted=counted))
    report(rig, range(1, 40), errors={"m1": 600, "m2": 90, "m3": -90})
    assert sorted(results(rig, "Counted")) == [("ahead", 2), ("behind", 1)]


@DECLARED_OR_NOT
@pytest.mark.parametrize("uploaders", [2, 9])
def test_delivered_within_keeps_batch_uploads_and_delays_no_pattern(make_rig, options, uploaders):
    rules = {"Sums": SUMS, "Feeders": FEEDERS, "Silent": SILENT, "Tamper": TAMPER}
    sql, broker = app(f"{options} DELIVERED WITHIN 40 SECONDS", **rules), Topics()
    rig = make_rig(sql, **broker.feeding("R"))
    kept, sent = {meter: [] for meter in METERS}, []
    for second in range(0, 70, 2):
        rig.go_to(second)
        for number, meter in enumerate(METERS):
            kept[meter].append(reading(second, meter, second // 2 % 4))
            if number >= uploaders or second % 30 == 2 * number or second == 68:
                broker.waiting += kept[meter]
                sent += kept[meter]
                kept[meter] = []
        rig.server.step()
        assert len(rig.results("Tamper")) == sum(event["v"] == 2 for event in sent)
    assert (results(rig, "Silent"), rig.set_aside[:3]) == ([], [])
    rig.go_to(125)
    for name in rules:
        wanted = rows(gridcep.query(sql, select=name, until=at(125), R=sent).to_pylist())
        assert (name, Counter(results(rig, name))) == (name, wanted)


ERRORS = {"m0": 0, "m1": 3, "m2": -3, "m3": 45, "m4": -45, "m5": 600, "m6": -3 * 3600}
TRUE = [f"t{number}" for number in range(8)]


@DECLARED_OR_NOT
@pytest.mark.parametrize("others_go_on", [True, False])
@pytest.mark.parametrize("reports", [1, 4])
def test_a_device_that_stops_is_silent_within_2_s_whatever_its_clock(
    make_rig, options, others_go_on, reports
):
    rig = make_rig(app(options, Silent=SILENT))
    last = 3 * (reports - 1)
    report(rig, range(0, last + 1, 3), [*ERRORS, *TRUE], ERRORS)
    going_on = TRUE if others_go_on else []
    if going_on:
        report(rig, range(last + 3, last + 10, 3), going_on)
    rig.go_to(last + 9.5)
    assert results(rig, "Silent") == []
    rig.go_to(last + 12)
    stopped = [meter for meter in (*ERRORS, *TRUE) if meter not in going_on]
    assert sorted(results(rig, "Silent")) == [(meter, last + 10 + ERRORS.get(meter, 0)) for meter in stopped]


@DECLARED_OR_NOT
@pytest.mark.parametrize("true", [0, 8], ids=["all clocks differ", "most are true"])
def test_a_device_that_keeps_sending_is_never_silent(make_rig, options, true):
    rig, meters = make_rig(app(options, Silent=SILENT)), [*reversed(ERRORS), *TRUE[:true]]
    for turn in range(8):
        for number, meter in enumerate(meters):
            report(rig, [9.5 * turn + number / 2], [meter], ERRORS)
        if turn in (2, 5):
            rig.crash() if turn == 2 else rig.stop()
            rig.start()
    assert (results(rig, "Silent"), rig.set_aside) == ([], [])


@pytest.fixture
def with_roster(make_rig, tmp_path):
    def make(options, listed):
        (tmp_path / "roster.jsonl").write_text(
            "".join(json.dumps({"meter": meter}) + "\n" for meter in listed)
        )
        tables = table_readers([f"Roster={tmp_path / 'roster.jsonl'}"], ReadOptions())
        sql = app(options, Silent=f"{SILENT} EXPECTING Roster") + "CREATE TABLE Roster (meter TEXT) KEY meter"
        return make_rig(sql, tables=tables)

    return make


@pytest.mark.parametrize("together", [True, False], ids=["together", "one at a time"])
@pytest.mark.parametrize("error", [0, -3, -45, 600])
def test_a_roster_takes_no_wrong_clock_for_a_silence(with_roster, error, together):
    rig = with_roster("PRODUCER meter", [*METERS, "never"])
    for second in range(0, 20, 2):
        for meters in [METERS] if together else [[meter] for meter in METERS]:
            report(rig, [second], meters, {"m1": error})
    assert ([meter for meter, _ in rig.results("Silent")], rig.set_aside) == (["never"], [])


@DECLARED_OR_NOT
def test_a_roster_names_the_devices_that_never_spoke_or_stopped(with_roster, options):
    rig = with_roster(options, [*ERRORS, *TRUE, "never"])
    report(rig, range(10), [*reversed(ERRORS), *TRUE, "unlisted"], ERRORS)
    assert results(rig, "Silent") == []
    going_on = [meter for meter in (*ERRORS, *TRUE) if meter not in ("m5", "m6")]
    report(rig, range(10, 13), going_on, ERRORS)
    assert results(rig, "Silent") == [("never", pytest.approx(10, abs=3))]
    report(rig, range(13, 22), going_on, ERRORS)
    assert sorted(results(rig, "Silent")[1:]) == [(meter, 19 + ERRORS[meter]) for meter in ("m5", "m6")]
    report(rig, range(22, 40), going_on, ERRORS)
    assert (len(results(rig, "Silent")), rig.set_aside) == (3, [])


@pytest.mark.slow
@DECLARED_OR_NOT
@pytest.mark.parametrize("error", [0, -20], ids=["in order", "one slow clock"])
def test_memory_stays_flat_under_ever_new_keys(make_rig, monkeypatch, options, error):
    for module in (devices, device_feeder):
        monkeypatch.setattr(module, "MOST_DEVICES", 1000)
    rig, sizes = make_rig(app(options, Sums=SUMS, Silent=SILENT, Tamper=TAMPER)), []
    for second in range(0, 240, 2):
        rig.go_to(second)
        new = [reading(second, f"new{second:03}-{number:02}") for number in range(50)]
        rig.send("R", *new, reading(second + error, "old", 1 + second // 2 % 2))
        if second % 4 == 2:
            status = rig.status()
            units = status["engine"]["units"].values()
            timekeeping = status["clocks"]["R"]["bytes"] + sum(
                unit.get("timekeeping_bytes", 0) for unit in units
            )
            sizes.append((timekeeping, sum(unit["memory"] for unit in units)))
    for early, late in zip(zip(*sizes[:30], strict=True), zip(*sizes[30:], strict=True), strict=True):
        assert max(late) <= 1.1 * max(early)
    rig.go_to(270)
    assert results(rig, "Tamper") == [("old", second + error) for second in range(2, 240, 4)]
    assert (len(results(rig, "Silent")), sum(row[2] for row in results(rig, "Sums"))) == (6_001, 6_180)


def unit_of(rig, limit):
    units = [unit for unit in rig.status()["engine"]["units"].values() if unit["memory_limit"] == limit]
    return max(units, key=lambda unit: unit["peak_memory"])


@DECLARED_OR_NOT
def test_overdue_state_makes_room_within_a_memory_limit(make_rig, options):
    """Attempts that would wait for their devices' next events would not fit."""
    rig = make_rig(app(options, Tamper=f"{TAMPER} QOS memory <= 200 EVENTS"))
    for second in range(90):
        report(rig, [second], [f"new{second}-{number}" for number in range(10)])
        report(rig, [second], METERS[:3], {"m1": -60, "m2": 600}, v=1 + second % 2)
    assert (rig.status()["health"], len(results(rig, "Tamper")), rig.set_aside) == ("ok", 3 * 45, [])
    assert unit_of(rig, 200)["peak_memory"] <= 200


@DECLARED_OR_NOT
def test_a_rule_by_device_sheds_within_its_memory_limit_and_counts_it(make_rig, options):
    rig = make_rig(app(options, Tamper=f"{TAMPER} QOS memory <= 200 EVENTS ON OVERLOAD SHED"))
    errors, crowd = {"m1": -60, "m2": 600}, [f"c{number}" for number in range(500)]
    report(rig, range(8), errors=errors, v=0)
    for v in (1, 2):
        for first in range(0, len(crowd), 50):
            report(rig, [7 + v], crowd[first : first + 50], v=v)
    found, unit = [row[:2] for row in results(rig, "Tamper")], unit_of(rig, 200)
    assert set(found) <= {(meter, 9) for meter in crowd} and 0 < len(set(found)) == len(found)
    assert unit["peak_memory"] <= 200 and unit["shed"] + unit["shed_state"] >= len(crowd) - len(found) > 0
    for v in (1, 2):
        report(rig, [20 + v], errors=errors, v=v)
    after = sorted(row[:2] for row in results(rig, "Tamper")[len(found) :])
    assert after == [(meter, 22 + errors.get(meter, 0)) for meter in METERS]


@pytest.mark.parametrize(
    ("rule", "device"),
    [(TAMPER, "meter"), ("SELECT meter, ts FROM R WHERE v = 2", "topic or key")],
    ids=["keyed", "filter"],
)
def test_kafka_keys_are_devices_over_all_partitions(make_rig, kafka, rule, device):
    topic, errors = kafka.new_topic(), {"m1": 600, "m2": -3 * 3600}
    rig = make_rig(app("", Found=rule), inputs=[route("R", kafka.url(topic))])
    for second in range(8):
        rig.go_to(second)
        for meter in METERS:
            event = reading(second + errors.get(meter, 0), meter, 1 + second % 2)
            kafka.producer.produce(topic, json.dumps(event).encode(), key=meter)
        assert kafka.producer.flush(60) == 0
        wait_until(lambda turns=second + 1: rig.status()["events"]["R"]["read"] == turns * len(METERS))
    wanted = [(meter, second + errors.get(meter, 0)) for meter in METERS for second in (1, 3, 5, 7)]
    assert (sorted(results(rig, "Found")), rig.set_aside) == (wanted, [])
    clocks = rig.status()["clocks"]["R"]
    assert (clocks["device"], clocks["devices"]) == (device, len(METERS))
    assert [(each["device"], each["fault"]) for each in clocks["faults"]] == [
        ("m1", "ahead"),
        ("m2", "behind"),
    ]
