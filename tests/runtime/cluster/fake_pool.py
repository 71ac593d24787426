"""Workers in this process. Calls between any two keep their order, as Ray's do, and nothing else does."""

import pickle
import random
from collections import defaultdict, deque

from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.outbox import Outbox
from gridcep.runtime.cluster.share import DRIVER
from gridcep.runtime.cluster.worker import Executor


class FakePool:
    def __init__(self, slots, seed=0):
        self._slots = dict(slots)
        self.workers = dict(slots)
        self.hosts = {name: Executor(name) for name in slots}
        self.calls = self.polls = 0
        self.on_reply = None
        self.silent = ()
        # By the number of the call at which it happens, the worker that dies.
        self.doom = {}
        # In calls from readers, for the driver to hear of.
        self.raised = []
        # Workers that take no call for now, and those of them that have been noticed.
        self.slow = set()
        self.late = set()
        # Whether the driver's orders come before any other, and replies at once.
        self.in_turn = False
        self._chance = random.Random(seed)
        self._dead = set()
        self._queues = defaultdict(deque)
        self._outboxes = defaultdict(Outbox)
        # A call takes a millisecond.
        self._now = 0.0
        self._joined = False

    @property
    def has_work(self):
        return any(self._queues.values()) or any(box.due_at is not None for box in self._outboxes.values())

    def kill(self, worker):
        self._dead.add(worker)

    def revive(self, worker):
        self.hosts[worker], self.workers[worker], self._joined = Executor(worker), self._slots[worker], True

    def tell(self, worker, call):
        self._queues[DRIVER, worker].append(call)

    def replies(self, seconds):
        if self.raised:
            raise self.raised.pop()
        ways = [way for way, queue in self._queues.items() if queue and way[1] not in self.slow]
        if ways:
            way = min(ways, key=lambda way: way[0] != DRIVER) if self.in_turn else self._chance.choice(ways)
            self.execute(way[1], self._queues[way].popleft())
        waiting = [
            box for name, box in self._outboxes.items() if box.due_at is not None and name not in self.slow
        ]
        self._now += 0.001
        if waiting and not ways:
            self._now = max(self._now, min(box.due_at for box in waiting))
        due = [box for box in waiting if box.due_at <= self._now]
        self._chance.shuffle(due)
        fetched = due if self.in_turn else due[: self._chance.randint(0, len(due))]
        self.polls += len(fetched)
        return [box.take(self._now) for box in fetched]

    def ask(self, questions, patient=True):
        self._check(*questions)
        assert not (patient and self.late & questions.keys()), "This would wait for ever."
        asked = (name for name in questions if name not in self.late)
        return {name: _copied(_copied(questions[name])(self.hosts[name])) for name in asked}

    def regroup(self):
        """What was on its way between the others still arrives, later."""
        self.workers = {name: nodes for name, nodes in self.workers.items() if name not in self._dead}
        self._dead.clear()

    def watch(self):
        self._check(*self.workers)
        joined, self._joined = self._joined, False
        return joined

    def execute(self, worker, call):
        if worker not in self.workers:
            return
        self.calls += 1
        if self.calls in self.doom:
            self.kill(self.doom[self.calls])
        self._check(worker)
        reply, calls = self.hosts[worker].execute(call)
        if reply is not None:
            self._outboxes[worker].put(reply)
        for to, onward in calls:
            self._queues[worker, to].append(onward)

    def _check(self, *workers):
        if lost := self._dead.intersection(workers) or set(workers) - self.workers.keys():
            raise WorkerLost(f"{min(lost)} is lost.")


def _copied(value):
    return pickle.loads(pickle.dumps(value))  # noqa: S301
