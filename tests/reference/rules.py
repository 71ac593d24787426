"""Contexts, lookups, throttles and alarms, the slow and obvious way. Events are dicts with a time "t"."""


def instances(events, *, duration, overlapping, now):
    """Events have "key" and "closes". Gives dicts with key, start, end (None while open) and opener."""
    found = []
    for event in events:
        for instance in found:
            if instance["end"] is None and duration and instance["start"] + duration <= event["t"]:
                instance["end"] = instance["start"] + duration
        running = [each for each in found if each["key"] == event["key"] and each["end"] is None]
        if event["closes"]:
            for instance in running:
                instance["end"] = event["t"]
        elif overlapping or not running:
            found.append({"key": event["key"], "start": event["t"], "end": None, "opener": event})
    for instance in found:
        if instance["end"] is None and duration and instance["start"] + duration <= now:
            instance["end"] = instance["start"] + duration
    return found


def inside(instance, event):
    ended = instance["end"] is not None and instance["end"] <= event["t"]
    return instance["key"] == event["key"] and instance["start"] <= event["t"] and not ended


def rows_as_of(rows, time):
    """The latest version of each "id"."""
    versions = sorted((row for row in rows if row["t"] <= time), key=lambda row: row["t"])
    return list({row["id"]: row for row in versions}.values())


def throttled(events, pause):
    passed = []
    for event in events:
        if not any(other["key"] == event["key"] and event["t"] < other["t"] + pause for other in passed):
            passed.append(event)
    return passed


def alarm_changes(events, raising, clearing, now):
    """For one key. A side is (condition, quorum, hold); a quorum is None, any or all, over each "member".

    Gives (state, time, the event that began the hold, the events since the raising condition began).
    """
    changes, latest, episode = [], {}, []
    raised, began = False, None

    def pass_time(time):
        nonlocal raised, began, episode
        hold = (clearing if raised else raising)[2]
        if began is not None and began["t"] + hold <= time:
            changes.append(("cleared" if raised else "raised", began["t"] + hold, began, list(episode)))
            episode = [] if raised else episode
            raised, began = not raised, None

    for event in events:
        pass_time(event["t"])
        latest[event["member"]] = event
        condition, quorum, _ = clearing if raised else raising
        holds = quorum(map(condition, latest.values())) if quorum else condition(event)
        began = (began or event) if holds else None
        episode = [*episode, event] if raised or holds else []
        pass_time(event["t"])
    pass_time(now)
    return changes
