"""The `sensors` section of a topology file, and the messages that sources send. Both spell a source alike."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gridcep.connectors.topology.network import Fields, named_entries
from gridcep.model.document import MILLISECONDS, Entry
from gridcep.model.errors import DataError, Document, ProgramError
from gridcep.model.time import DAY, MILLISECOND
from gridcep.model.topology import Topology
from gridcep.quality.adverts import (
    FORMAT_VERSION,
    Advert,
    BatteryStatus,
    Circle,
    Configuration,
    Confirmation,
    Costs,
    Leave,
    Message,
    Tuning,
)
from gridcep.quality.models import Model, Setup

MOST_CONFIGURATIONS = 32
MOST_ITEMS = 10_000
LONGEST_NAME = 200
_DEEPEST = 5
_LONGEST_DURATION = 365 * DAY
_MOST_COST = 1e9

_MILLIWATTS = {"mW": 1.0, "W": 1e3, "uW": 1e-3, "µW": 1e-3}
_JOULES = {"J": 1.0, "kJ": 1e3, "mWh": 3.6, "Wh": 3.6e3}
_PERCENT = {"%": 1.0}
_SHARE = {"": 1.0, "%": 0.01}
_METRES = {"m": 1.0, "cm": 0.01, "km": 1e3}
_METRIC_UNITS = {
    "interval": MILLISECONDS,
    "latency": MILLISECONDS,
    "accuracy": _METRES,
    "completeness": _SHARE,
}

_ADVERT_KEYS = (
    *("stream", "key", "targets", "configurations", "coverage"),
    *("battery", "capacity", "budget", "switching_cost"),
)
_TIMES = ("confirm", "heal", "hold", "look_ahead", "retry")
_MESSAGE_KEYS = {
    "advertise": _ADVERT_KEYS,
    "confirm": ("command",),
    "status": ("battery",),
    "leave": (),
}


def read_sensors(topology: Topology) -> Setup | None:
    section = topology.sections.get("sensors")
    if section is None:
        return None
    given = section.fields(("sources", "budgets", "controller"))
    budgets = given["budgets"].mapping() if "budgets" in given else {}
    tuning = _tuning(given["controller"]) if "controller" in given else Tuning()
    adverts, models, places = [], {}, {}
    for name, origin, entry in named_entries(given.get("sources"), "a source"):
        keys = entry.fields(("name", *_ADVERT_KEYS, "model"), required=("stream", "configurations"))
        adverts.append(_advert(_name(origin), keys))
        models[name], places[name] = _model(keys["model"]) if "model" in keys else Model(), origin.place
    limits = {name: _cost(entry, _MILLIWATTS) for name, entry in budgets.items()}
    return Setup(replace(tuning, budgets=limits), tuple(adverts), models, places)


def read_message(message: Mapping[str, Any]) -> Message:
    """Raises DataError with the cause."""
    try:
        return _message(_entry(dict(message), Document("message", ""), 0))
    except ProgramError as error:
        raise DataError(error.message) from None


def message_to_json(message: Message) -> dict[str, Any]:
    if isinstance(message, Confirmation):
        return {"type": "confirm", "source": message.source, "command": message.command}
    if isinstance(message, BatteryStatus):
        return {"type": "status", "source": message.source, "battery": message.battery}
    if isinstance(message, Leave):
        return {"type": "leave", "source": message.source}
    return {"type": "advertise", **vars(message)} | {
        "targets": list(message.targets) if message.key and message.targets else None,
        "coverage": [vars(circle) for circle in message.coverage],
        "configurations": {
            name: {"power": c.power_mw, **c.metrics} for name, c in message.configurations.items()
        },
    }


def _message(root: Entry) -> Message:
    head = root.fields(root.mapping(), required=("type", "source"))
    if "version" in head and head["version"].count() != FORMAT_VERSION:
        raise root.error(f"This gridcep reads messages of version {FORMAT_VERSION} only.")
    kind, source = head["type"].one_of(_MESSAGE_KEYS, "type of message"), _name(head["source"])
    own = _MESSAGE_KEYS[kind]
    required = ("stream", "configurations") if kind == "advertise" else own
    keys = root.fields(("version", "type", "source", *own), required)
    match kind:
        case "advertise":
            return _advert(source, keys)
        case "confirm":
            return Confirmation(source, keys["command"].count())
        case "status":
            return BatteryStatus(source, _percent(keys["battery"]))
    return Leave(source)


def _entry(value: object, document: Document, depth: int, key: str | None = None) -> Entry:
    """A JSON value as a file would have given it, so that one reader serves both."""
    if depth > _DEEPEST:
        raise ProgramError("The message is nested too deeply.")
    if isinstance(value, dict | list) and len(value) > MOST_ITEMS:
        raise ProgramError(f"A list in a message can have at most {MOST_ITEMS:,} items.")
    under = None if key is None else Entry(key[:LONGEST_NAME], document)
    if isinstance(value, dict):
        members = {
            name[: LONGEST_NAME + 1]: _entry(v, document, depth + 1, name) for name, v in value.items()
        }
        return Entry(members, document, key=under)
    if isinstance(value, list):
        return Entry([_entry(item, document, depth + 1, key) for item in value], document, key=under)
    return Entry(None if value is None else str(value)[: LONGEST_NAME + 1], document, key=under)


def _advert(source: str, keys: Fields) -> Advert:
    def optional(key: str, read: Callable[[Entry], Any]) -> Any:
        return read(keys[key]) if key in keys else None

    configurations = {
        _name(origin): _configuration(entry)
        for _, origin, entry in named_entries(keys["configurations"], "a configuration")
    }
    if not 1 <= len(configurations) <= MOST_CONFIGURATIONS:
        raise keys["configurations"].error(f"A source has from 1 to {MOST_CONFIGURATIONS} configurations.")
    targets = optional("targets", lambda entry: tuple(dict.fromkeys(map(_name, entry.items()))))
    if targets is not None and "key" not in keys:
        raise keys["targets"].error('"targets" needs a "key": the column whose values it lists.')
    if targets == ():
        raise keys["targets"].error('Name at least one target, or leave "targets" out for all of them.')
    if (capacity := optional("capacity", Entry.count)) == 0:
        raise keys["capacity"].error('"capacity" must be above zero.')
    return Advert(
        source,
        _name(keys["stream"]),
        configurations,
        key=optional("key", _name),
        targets=targets,
        coverage=optional("coverage", lambda entry: tuple(map(_circle, entry.items()))) or (),
        battery=optional("battery", _percent),
        capacity=capacity,
        budget=optional("budget", _name),
        switching_cost=optional("switching_cost", _cost),
    )


def _configuration(entry: Entry) -> Configuration:
    """Every key but the name and the power is a metric."""
    folded = replace(entry, value={name.casefold(): value for name, value in entry.mapping().items()})
    keys = folded.fields(folded.mapping(), required=("power", "interval"))
    metrics = {
        name: value.amount(_METRIC_UNITS[name]) if name in _METRIC_UNITS else value.number()
        for name, value in keys.items()
        if name not in ("name", "power")
    }
    if not MILLISECOND <= metrics["interval"] * MILLISECOND <= _LONGEST_DURATION:
        raise keys["interval"].error('"interval" must be from 1 ms to 365 d.')
    if metrics.get("completeness", 0) > 1:
        raise keys["completeness"].error(
            '"completeness" is a share: from 0 to 1, or a percentage such as 99%.'
        )
    return Configuration(_cost(keys["power"], _MILLIWATTS), metrics)


def _circle(entry: Entry) -> Circle:
    keys = entry.fields(("x", "y", "radius"), required=("x", "y", "radius"))
    return Circle(keys["x"].number(_METRES), keys["y"].number(_METRES), keys["radius"].positive(_METRES))


def _tuning(entry: Entry) -> Tuning:
    keys = entry.fields((*_TIMES, "low_battery", "weights", "costs"))
    weights = keys["weights"].fields(("system", "monitoring")) if "weights" in keys else {}
    costs = keys["costs"].fields(tuple(vars(Costs()))) if "costs" in keys else {}
    settings: dict[str, Any] = {name: _duration(keys[name]) for name in _TIMES if name in keys}
    for name in ("confirm", "retry"):
        if settings.get(name, math.inf) < MILLISECOND:
            raise keys[name].error(f'"{name}" must be at least 1 ms.')
    settings |= {f"{name}_weight": _cost(weight) for name, weight in weights.items()}
    if "low_battery" in keys:
        settings["low_battery"] = _percent(keys["low_battery"])
    return Tuning(costs=Costs(**{name: _cost(cost) for name, cost in costs.items()}), **settings)


def _model(entry: Entry) -> Model:
    readers: dict[str, tuple[str, Callable[[Entry], Any]]] = {
        "noise": ("noisy", lambda columns: tuple(item.text() for item in columns.items())),
        "loss": ("loss", lambda share: _at_most(share, share.amount(_SHARE), 1)),
        "full_battery": ("battery_joules", lambda energy: energy.positive(_JOULES)),
        "decay": ("decay", lambda rate: rate.amount({"/h": 1.0, "/min": 60.0, "/d": 1 / 24})),
        "factor": ("factor", Entry.positive),
        **{name: (name, _duration) for name in ("delay", "degrades", "fails", "recovers")},
    }
    return Model(**{readers[key][0]: readers[key][1](value) for key, value in entry.fields(readers).items()})


def _name(entry: Entry) -> str:
    if len(name := entry.text()) > LONGEST_NAME or not name.isprintable():
        raise entry.error(f"A name has at most {LONGEST_NAME} characters, all of them printable.")
    return name


def _duration(entry: Entry) -> int:
    if (micros := round(entry.amount(MILLISECONDS) * MILLISECOND)) > _LONGEST_DURATION:
        raise entry.error("This time is too long; the limit is 365 d.")
    return micros


def _percent(entry: Entry) -> float:
    return _at_most(entry, entry.amount(_PERCENT), 100)


def _cost(entry: Entry, units: Mapping[str, float] | None = None) -> float:
    return _at_most(entry, entry.amount(units), _MOST_COST)


def _at_most(entry: Entry, value: float, limit: float) -> float:
    if value > limit:
        raise entry.error(f'"{entry.key.value if entry.key else value}" can be at most {limit:g}.')
    return value
