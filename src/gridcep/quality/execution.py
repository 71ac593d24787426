"""The execution: commands, their confirmations, and the handover from one source to the next.

The new source is switched on; it confirms; its first event begins its turn at the gate; and only then is the
old one switched off. If a step does not come in time, the new source is distrusted and another is chosen.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from gridcep.model.time import MILLISECOND, format_duration
from gridcep.quality.adverts import OFF, Command, Confirmation, Order
from gridcep.quality.analysis import lose
from gridcep.quality.gate import Turn
from gridcep.quality.knowledge import Distrust, Feed, Kind, Knowledge, Sensor, Switch, Timer, Wait

_INTERVALS_TO_START = 2
_ANSWERS_TO_START = 2
_LEAST_TIME_TO_START = 100 * MILLISECOND


@dataclass
class Executor:
    knowledge: Knowledge
    commands_sent: int = 0
    outbox: list[Command] = field(default_factory=list)

    def pursue(self, feed: Feed) -> None:
        """Takes the next step towards the feed's choice."""
        knowledge, lane = self.knowledge, feed.lane
        stream = knowledge.streams[feed.stream]
        for sensor in stream.candidates(feed.target):
            if feed.target in (sensor.ordered or OFF).targets:
                knowledge.unsettled[sensor.advert.source] = None
        if lane.expected and (lane.expected.source, lane.expected.configuration) == feed.choice:
            return
        lane.expected = None
        knowledge.timers.pop((Wait.FIRST_EVENT, *feed.key, ""), None)
        if feed.choice is None:
            if feed.owner is not None:
                lane.begin(Turn(None))
                self.handed_over(feed)
        elif not _is_serving(stream.sensors[feed.choice[0]], feed):
            knowledge.unsettled[feed.choice[0]] = None
            self._expect(feed, stream.sensors[feed.choice[0]])

    def command(self, ripe: Container[Timer]) -> None:
        """`ripe` are the timers that have just run out."""
        knowledge = self.knowledge
        for name in knowledge.unsettled:
            sensor = knowledge.sensors.get(name)
            if sensor is None or (order := self._order(sensor)) == sensor.ordered:
                continue
            timer = Wait.START, "", "", name
            if timer not in ripe and (start := self._start_time(sensor)) > knowledge.now:
                knowledge.timers[timer] = min(start, knowledge.timers.get(timer, start))
            else:
                knowledge.timers.pop(timer, None)
                self.commands_sent += 1
                sensor.ordered, sensor.command, sensor.commanded_at = order, self.commands_sent, knowledge.now
                self.outbox.append(Command(sensor.command, name, order))
                knowledge.timers[Wait.CONFIRMATION, "", "", name] = knowledge.now + knowledge.tuning.confirm
        knowledge.unsettled.clear()

    def confirm(self, confirmation: Confirmation) -> None:
        """One for a command that has been overtaken says nothing."""
        knowledge = self.knowledge
        sensor = knowledge.sensors[confirmation.source]
        timer = Wait.CONFIRMATION, "", "", confirmation.source
        if sensor.ordered is None or confirmation.command != sensor.command:
            return
        sensor.meter(knowledge.now)
        sensor.confirmed, sensor.answer_time = sensor.ordered, knowledge.now - sensor.commanded_at
        knowledge.timers.pop(timer, None)
        for feed in self._choosers(sensor):
            # At once, since its first event may be in this very step.
            if feed.choice is not None and feed.choice[1] in sensor.advert.configurations:
                self.pursue(feed)

    def handed_over(self, feed: Feed) -> None:
        knowledge, turns = self.knowledge, feed.lane.turns
        old, new = turns[-2:]
        knowledge.timers.pop((Wait.FIRST_EVENT, *feed.key, ""), None)
        knowledge.touch(feed)
        if feed.lost and new.source is not None:
            # Where it is now, the new source's first reading will tell.
            feed.lost = feed.located = False
        if (old.source, old.configuration) == (new.source, new.configuration):
            return
        feed.measured, feed.lapses, feed.degraded_since = {}, [], None
        if old.source is not None:
            knowledge.unsettled[old.source] = None
        configuration = new.configuration or None
        switch = Switch(knowledge.now, *feed.key, old.source, new.source, configuration, feed.reason)
        knowledge.switches.append(switch)
        knowledge.switch_count += 1
        now_has = f"{new.source} ({configuration})" if new.source else "no source"
        knowledge.raise_event(Kind.SWITCHED, new.source, f"{feed.label} has {now_has}: {feed.reason}")

    def remind(self, name: str) -> None:
        """A source that sends events though it was switched off has missed the command."""
        knowledge, sensor = self.knowledge, self.knowledge.sensors.get(name)
        if sensor and sensor.ordered == OFF and knowledge.now - sensor.commanded_at > knowledge.tuning.retry:
            sensor.ordered = None
            knowledge.unsettled[name] = None

    def expire(self, timer: Timer) -> None:
        knowledge = self.knowledge
        wait, stream, target, source = timer
        if wait == Wait.START:
            knowledge.unsettled[source] = None
            return
        if wait == Wait.CONFIRMATION:
            self._unconfirmed(knowledge.sensors[source])
            return
        feed = knowledge.feed((stream, target))
        if wait == Wait.RETRY:
            self._retry(feed, source)
        elif feed.lane.expected is not None and (expected := feed.lane.expected.source) is not None:
            feed.lane.expected = None
            lose(knowledge, feed, expected, f"it sends no events for {feed.label}")

    def _start_time(self, sensor: Sensor) -> int:
        """While the old source delivers, the new one is not needed until the next event is due."""
        knowledge, feeds = self.knowledge, self._choosers(sensor)
        if sensor.ordered != OFF or sensor.answer_time is None or not feeds:
            return knowledge.now
        if any(feed.owner not in knowledge.sensors or feed.owner in feed.distrust for feed in feeds):
            return knowledge.now
        longest = knowledge.tuning.look_ahead // 2
        due = min(feed.lane.heard_at + min(feed.lane.turn.interval, longest) for feed in feeds)
        return due - max(_ANSWERS_TO_START * sensor.answer_time, _LEAST_TIME_TO_START)

    def _retry(self, feed: Feed, source: str) -> None:
        knowledge = self.knowledge
        knowledge.trust(feed, source)
        if source == feed.owner and feed.lost and source in knowledge.sensors:
            # It was kept for want of another, and is still silent. It may have restarted and be off.
            knowledge.sensors[source].ordered = None

    def _expect(self, feed: Feed, sensor: Sensor) -> None:
        assert feed.choice is not None
        source, name = feed.choice
        if source in feed.distrust and feed.distrust[source].kind != Kind.DEGRADED:
            return
        if _is_running(sensor, feed):
            interval = sensor.advert.configurations[name].interval
            feed.lane.expected = Turn(source, name, interval)
            patience = self.knowledge.tuning.confirm + _INTERVALS_TO_START * interval
            self.knowledge.timers[Wait.FIRST_EVENT, *feed.key, ""] = self.knowledge.now + patience

    def _unconfirmed(self, sensor: Sensor) -> None:
        knowledge, source = self.knowledge, sensor.advert.source
        if sensor.ordered == OFF:
            sensor.meter(knowledge.now)
            sensor.confirmed = OFF
        elif waiting := self._awaiting(sensor):
            cause = (
                f"did not confirm command {sensor.command} within {format_duration(knowledge.tuning.confirm)}"
            )
            knowledge.raise_event(Kind.UNCONFIRMED, source, f"it {cause}")
            for feed in waiting:
                knowledge.distrust(feed, source, Distrust(Kind.UNCONFIRMED, cause))

    def _choosers(self, sensor: Sensor) -> list[Feed]:
        feeds = self.knowledge.streams[sensor.advert.stream].feeds_of(sensor.advert)
        return [feed for feed in feeds if feed.choice and feed.choice[0] == sensor.advert.source]

    def _awaiting(self, sensor: Sensor) -> list[Feed]:
        """The feeds that have chosen it and that it does not serve yet."""
        return [
            feed
            for feed in self._choosers(sensor)
            if feed.lost or feed.choice != (feed.owner, feed.lane.turn.configuration)
        ]

    def _order(self, sensor: Sensor) -> Order:
        """It keeps serving a target that it is to lose until the next source has taken over."""
        advert = sensor.advert
        feeds = self.knowledge.streams[advert.stream].feeds_of(advert)
        chosen = {feed.target: feed.choice[1] for feed in self._choosers(sensor) if feed.choice}
        leaving = {
            f.target: f.lane.turn.configuration for f in feeds if f.owner == advert.source and not f.lost
        }
        configuration = next(iter((chosen or leaving).values()), None)
        if configuration not in advert.configurations:
            return OFF
        return Order(configuration, tuple(sorted(chosen | leaving)))


def _is_serving(sensor: Sensor, feed: Feed) -> bool:
    """As chosen. A new advertisement may have changed what a configuration's name stands for."""
    turn = feed.lane.turn
    return (
        not feed.lost
        and feed.choice == (turn.source, turn.configuration)
        and turn.interval == sensor.advert.configurations[turn.configuration].interval
    )


def _is_running(sensor: Sensor, feed: Feed) -> bool:
    confirmed = sensor.confirmed
    return (
        feed.choice is not None
        and sensor.ordered == confirmed
        and confirmed.configuration == feed.choice[1]
        and feed.target in confirmed.targets
    )
