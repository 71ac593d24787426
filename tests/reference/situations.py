"""Situations and silence, the slow and obvious way: docs/situations.md, in Python.

Every event is kept for ever, and every decision is made from scratch. An event is a dict with "time",
"key", "fits" (a set of step names) and whatever the conditions read. A combination maps each step's name
to the numbers of its events.
"""

from dataclasses import dataclass, field
from itertools import combinations, product
from math import inf


@dataclass(frozen=True)
class Operand:
    name: str
    least: int = 1
    most: float = 1
    absent: bool = False


@dataclass
class Rule:
    form: str
    operands: list
    # Each is (names, test): the test takes one event for each name.
    conditions: list = field(default_factory=list)
    within: float = inf
    pick: str = "NEXT"
    consume: bool = False
    count: int = 1
    distinct: str | None = None
    # From an event to the time at which its partition closes.
    expiry: object = lambda event: inf


def situations(rule, events, until):
    """(time, key, combination) for each match. An event that fits None closes its partition."""
    partitions, current = [], {}
    for number, event in enumerate(events):
        if event["key"] not in current:
            current[event["key"]] = _Partition(rule, events)
            partitions.append((event["key"], current[event["key"]]))
        if event["fits"] is None:
            current.pop(event["key"]).pass_time(event["time"])
        else:
            current[event["key"]].arrive(number)
    for partition in current.values():
        partition.pass_time(inf if partition.ends_in_range else until)
    return [(time, key, found) for key, partition in partitions for time, found in partition.matches]


class _Partition:
    def __init__(self, rule, events):
        self.rule, self.events = rule, events
        self.operands = rule.operands
        if rule.form == "AT_LEAST":
            self.operands = [Operand("any", rule.count, rule.count)]
        self.ordered = rule.form != "ALL_OF"
        # The name of the step that each required event belongs to.
        self.slots = [o.name for o in self.operands if not o.absent for _ in range(o.least)]
        self.pick = rule.pick if len(self.slots) > 1 else "NEXT"
        names = [o.name for o in self.operands]
        tail = self.operands[names.index(self.slots[-1]) :] if self.ordered else self.operands
        self.waits = any(o.absent for o in tail) or tail[-1].least != tail[-1].most
        self.ends_in_range = self.waits and not any(o.absent for o in tail)
        self.seen, self.consumed, self.attempts, self.matches = [], set(), [], []

    def time(self, number):
        return self.events[number]["time"]

    def fits(self, number, name):
        fits = self.events[number]["fits"]
        return bool(fits) if name == "any" else name in fits

    def arrive(self, number):
        self.pass_time(self.time(number))
        self.seen.append(number)
        if self.opens(number):
            self.attempts.append(number)
        final = self.operands[-1]
        if not self.waits:
            self.complete_with(number)
        elif self.ordered and not final.absent and self.fits(number, final.name):
            self.complete_if_full(number, final)

    def opens(self, number):
        if not self.ordered:
            return any(self.fits(number, name) for name in self.slots)
        leading = self.operands[: [o.name for o in self.operands].index(self.slots[0])]
        recent = [n for n in self.seen[:-1] if self.time(n) > self.time(number) - self.rule.within]
        return self.fits(number, self.slots[0]) and not any(
            self.fits(n, o.name) and self.allowed({self.slots[0]: [number], o.name: [n]})
            for o in leading
            for n in recent
        )

    def complete_with(self, last):
        if self.pick == "LATEST":
            chosen = self.latest(last) if self.attempts else None
            if chosen and not self.barred(chosen):
                self.report(self.time(last), chosen)
            return
        for start in list(self.attempts):
            found = self.every(start, last) if self.pick == "EVERY" else self.next(start, last)
            if found and self.pick == "NEXT" and not self.rule.consume:
                self.attempts.remove(start)
            for chosen in found:
                if not self.barred(chosen) and self.report(self.time(last), chosen):
                    return

    def complete_if_full(self, number, final):
        for start in list(self.attempts):
            for chosen in self.next(start, None):
                if not self.barred(chosen) and len(self.gathered(chosen)[final.name]) == final.most:
                    self.attempts.remove(start)
                    if self.report(self.time(number), chosen):
                        return

    def pass_time(self, now):
        while self.attempts and self.time(self.attempts[0]) + self.rule.within <= now:
            start = self.attempts[0]
            deadline = self.time(start) + self.rule.within
            if self.waits and deadline <= self.rule.expiry(self.events[start]):
                for chosen in self.at_deadline(start):
                    if not self.barred(chosen) and self.report(deadline, chosen):
                        break
            self.attempts = [n for n in self.attempts if n != start]

    def at_deadline(self, start):
        lasts = [n for n in self.seen if n >= start and n not in self.consumed]
        if self.pick == "LATEST":
            return [chosen for last in lasts if (chosen := self.latest(last)) and min(chosen) == start]
        if self.ordered:
            return self.every(start, None) if self.pick == "EVERY" else self.next(start, None)
        found = [chosen for last in lasts for chosen in self.every(start, last)]
        return found if self.pick == "EVERY" else found[:1]

    def candidates(self, name, start):
        return [n for n in self.seen if n >= start and n not in self.consumed and self.fits(n, name)]

    def every(self, start, last):
        """All combinations with these ends, the preferred first."""
        first = self.attempts[0] if start is None else start
        counts = {name: self.slots.count(name) for name in self.slots}
        found = []
        for groups in product(*(combinations(self.candidates(name, first), n) for name, n in counts.items())):
            chosen = [number for group in groups for number in group]
            if (
                len(set(chosen)) == len(chosen)
                and start in (None, min(chosen))
                and last in (None, max(chosen))
                and (chosen == sorted(chosen) or not self.ordered)
                and self.allowed(self.named(chosen))
            ):
                found.append(chosen)
        if self.ordered:
            return sorted(found)
        return sorted(found, key=lambda chosen: (chosen.index(last), chosen.index(min(chosen)), chosen))

    def next(self, start, last):
        if not self.ordered:
            return self.every(start, last)[:1]
        chosen = [start]
        for name in self.slots[1:]:
            options = [n for n in self.candidates(name, start) if n > chosen[-1]]
            if last is not None and len(chosen) == len(self.slots) - 1:
                options = [n for n in options if n == last]
            options = [n for n in options if self.allowed(self.named([*chosen, n]))]
            if not options:
                return []
            chosen.append(options[0])
        return [chosen] if last in (None, chosen[-1]) else []

    def latest(self, last):
        if not self.ordered:
            found = self.every(None, last)
            return max(found, key=lambda chosen: (-chosen.index(last), chosen[::-1]), default=None)
        if not self.fits(last, self.slots[-1]):
            return None
        chosen = [last]
        for position in reversed(range(len(self.slots) - 1)):
            pool = self.candidates(self.slots[position], self.attempts[0]) if position else self.attempts
            options = [n for n in pool if n < chosen[0] and self.allowed(self.named([n, *chosen], position))]
            if not options:
                return None
            chosen.insert(0, options[-1])
        return chosen

    def named(self, chosen, first_position=0):
        found = {o.name: [] for o in self.operands}
        for name, number in zip(self.slots[first_position:], chosen, strict=False):
            found[name].append(number)
        return found

    def allowed(self, found):
        if self.rule.distinct:
            values = [self.events[n][self.rule.distinct] for n in found["any"]]
            return len(set(values)) == len(values)
        return all(
            test(*(self.events[n] for n in numbers))
            for names, test in self.rule.conditions
            for numbers in product(*(found.get(name, []) for name in names))
        )

    def required_up_to(self, operand):
        index = self.operands.index(operand)
        return sum(o.least for o in self.operands[: index + 1] if not o.absent)

    def barred(self, chosen):
        for operand in (o for o in self.operands if o.absent):
            gap = self.required_up_to(operand)
            if not self.ordered:
                after = self.time(max(chosen)) - self.rule.within
                suspects = [n for n in self.seen if self.time(n) > after and n not in chosen]
            elif gap:
                suspects = [n for n in self.seen if chosen[gap - 1] < n < [*chosen, inf][gap]]
            else:
                suspects = []
            for n in suspects:
                if self.fits(n, operand.name) and self.allowed(self.named(chosen) | {operand.name: [n]}):
                    return True
        return False

    def gathered(self, chosen):
        found, limit = self.named(chosen), inf
        for operand in reversed(self.operands):
            if operand.least != operand.most:
                after = chosen[self.required_up_to(operand) - 1]
                for n in self.candidates(operand.name, after + 1):
                    has_room = n < limit and len(found[operand.name]) < operand.most
                    if has_room and self.allowed(self.named(chosen) | {operand.name: [n]}):
                        found[operand.name].append(n)
            limit = min([limit, *found[operand.name]])
        return found

    def report(self, time, chosen):
        """Says whether the match used its events up."""
        found = self.gathered(chosen)
        self.matches.append((time, found))
        if self.rule.consume:
            self.consumed.update(n for numbers in found.values() for n in numbers)
            self.attempts = [n for n in self.attempts if n not in self.consumed]
        return self.rule.consume


def silences(heard, duration, until, roster=None, since=None):
    """(deadline, key, time last heard or None). `heard` and `roster` hold (time, key), in order."""
    start = since if since is not None else min((time for time, _ in heard), default=inf)
    found = []
    for key in {key for _, key in (heard if roster is None else roster)}:
        marks = [(time, time) for time, other in heard if other == key]
        if roster is not None:
            joined = max(start, min(time for time, other in roster if other == key))
            marks = [(joined, None), *(mark for mark in marks if mark[0] >= joined)]
        for (time, last_heard), (following, _) in zip(marks, [*marks[1:], (until, None)], strict=True):
            if time + duration <= following:
                found.append((time + duration, key, last_heard))
    return found
