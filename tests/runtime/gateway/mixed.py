"""A placed application in this process: devices on a transport, and a gateway with a fake pool."""

from gridcep.runtime.device.ray import RayRegionServer
from tests.runtime.cluster.fake_pool import FakePool
from tests.runtime.device.fleet import Fleet, Post

GATEWAY = "gateway"


class Mixed(Fleet):
    """Set `on_ray` before `deploy`. The server of those nodes is called GATEWAY."""

    on_ray = ("hub", "control")

    def processes(self):
        return [*(node for node in super().processes() if node not in self.on_ray), GATEWAY]

    def start(self, node, state=None):
        if node != GATEWAY:
            return super().start(node, state)
        self.ray = FakePool({name: (name,) for name in self.on_ray}, self.chance.randrange(1_000))
        settings = self.settings(self.on_ray, self.folder / (state or node))
        self.servers[node] = RayRegionServer(
            settings, Post(self, self.on_ray), self.ray, self.supervision(self.on_ray), self.clock
        ).__enter__()
        return None

    def post(self, node, stream, events):
        return super().post(GATEWAY if node in self.on_ray else node, stream, events)

    @property
    def engine(self):
        return self.status(GATEWAY)["engine"]
