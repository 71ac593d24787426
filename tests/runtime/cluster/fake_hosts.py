"""Readers and their journal in this process. A call is carried out at once, on copies of its arguments."""

import pickle
from concurrent.futures import Future
from itertools import count

from gridcep.connectors.live.contract import Outage
from gridcep.model.errors import Error
from gridcep.runtime.cluster.errors import WorkerLost
from gridcep.runtime.cluster.readers.journal import Journal
from gridcep.runtime.cluster.readers.remote import NodeReader

_OBJECTS, _NUMBERS = {}, count()


class FakeActor:
    def __init__(self, target):
        self.number = next(_NUMBERS)
        _OBJECTS[self.number] = target

    @property
    def target(self):
        return _OBJECTS.get(self.number)

    def call(self, method, *arguments):
        future = Future()
        try:
            if self.target is None:
                raise Outage("lost")
            if method == "run":
                self.target.running = future
                return future
            future.set_result(_copied(getattr(self.target, method)(*_copied(arguments))))
        except Exception as error:
            if not isinstance(error, Error):
                raise
            future.set_exception(error)
        return future

    def kill(self):
        target = _OBJECTS.pop(self.number, None)
        if isinstance(target, Journal):
            target.close()
        elif target is not None:
            target.close()
            target.running.set_exception(Outage("lost"))


class _Worker:
    def __init__(self, pool, name):
        self._pool, self._name = pool, name

    def execute(self, call):
        try:
            self._pool.execute(self._name, call)
        except WorkerLost as lost:
            if self._name in self._pool.workers:
                self._pool.raised.append(lost)
            raise Outage("lost") from None


class FakeHosts:
    """Half of a `Reach`. Set `pool`."""

    def __init__(self, clock):
        self.clock, self.pool, self._readers = clock, None, []

    @property
    def readers(self):
        """By name, those that are alive."""
        return {name: actor for name, _, actor in self._readers if actor.target is not None}

    def own_host(self):
        return "c"

    def spawn(self, kind, host, *arguments, threads=1):
        actor = FakeActor(target := kind(*arguments))
        if kind is NodeReader:
            target.clock = self.clock
            self.prepare(target, host)
            self._readers.append((arguments[0].name, host, actor))
        return actor

    def prepare(self, reader, host):
        """A reader before it opens a source."""

    def worker(self, name):
        return FakeActor(_Worker(self.pool, name))

    def lose(self, host):
        for _, own, actor in self._readers:
            if own == host:
                actor.kill()

    def join(self, server):
        """Each step of the server is then one of every reader too."""
        own = server.step

        def step():
            more = [actor.target.step() for actor in self.readers.values()]
            self.pool.on_reply()
            return own() or any(more) or self.pool.has_work

        server.step = step


def _copied(value):
    return pickle.loads(pickle.dumps(value))  # noqa: S301
