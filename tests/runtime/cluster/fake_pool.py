"""Workers in this process. Calls between any two keep their order, as Ray's do, and nothing else does."""

import pickle
import random
from collections import defaultdict, deque
from functools import partial

from gridcep.runtime.cluster.share import Share
from gridcep.runtime.cluster.worker import Worker, WorkerLost


class FakePool:
    def __init__(self, seats, seed=0):
        self._seats = dict(seats)
        self.workers = dict(seats)
        self.hosts = {name: Worker(name) for name in seats}
        self.calls = 0
        self.silent = ()
        # By the number of the call at which it happens, the worker that dies.
        self.doom = {}
        # Workers that take no order for now.
        self.slow = set()
        # Whether the driver's orders come before any other, and replies at once.
        self.in_turn = False
        self._chance = random.Random(seed)
        self._dead = set()
        self._queues = defaultdict(deque)
        self._stale = []
        self._replies = []
        self._joined = False

    @property
    def busy(self):
        return bool(self._replies or any(self._queues.values()))

    def kill(self, worker):
        self._dead.add(worker)

    def revive(self, worker):
        self.hosts[worker], self.workers[worker], self._joined = Worker(worker), self._seats[worker], True

    def tell(self, worker, epoch, order):
        self._queues["driver", worker].append((epoch, order))

    def replies(self, seconds):
        if self._stale:
            worker, epoch, order = self._stale.pop()
            assert self.hosts[worker].execute(epoch, order).reply is None
        if ways := [way for way, queue in self._queues.items() if queue and way[1] not in self.slow]:
            way = ways[0] if self.in_turn else self._chance.choice(ways)
            self._execute(way[1], *self._queues[way].popleft())
        self._chance.shuffle(self._replies)
        cut = len(self._replies) if self.in_turn else self._chance.randint(0, len(self._replies))
        ready, self._replies = self._replies[:cut], self._replies[cut:]
        return ready

    def ask(self, questions):
        self._check(*questions)
        return {name: _copied(_copied(question)(self.hosts[name])) for name, question in questions.items()}

    def forget(self):
        """What was on its way still arrives, later."""
        self._stale += [(to, *call) for (_, to), queue in self._queues.items() for call in queue]
        self._queues.clear()
        self._replies = []

    def regroup(self):
        self.forget()
        self.workers = {name: nodes for name, nodes in self.workers.items() if name not in self._dead}
        self._stale = [call for call in self._stale if call[0] not in self._dead]
        self._dead.clear()

    def watch(self):
        self._check(*self.workers)
        joined, self._joined = self._joined, False
        return joined

    def _execute(self, worker, epoch, order):
        self.calls += 1
        if self.calls in self.doom:
            self.kill(self.doom[self.calls])
        self._check(worker)
        outcome = self.hosts[worker].execute(epoch, order)
        self._replies.append(outcome.reply)
        for to, packet in outcome.packets.items():
            self._queues[worker, to].append((epoch, partial(Share.hear, packet=packet)))
        if outcome.unfinished:
            self._queues[worker, worker].append((epoch, Share.go_on))

    def _check(self, *workers):
        if lost := self._dead.intersection(workers) or set(workers) - self.workers.keys():
            raise WorkerLost(f"{min(lost)} is lost.")


def _copied(value):
    return pickle.loads(pickle.dumps(value))  # noqa: S301
