import pytest

from gridcep.quality.models import Setup
from gridcep.runtime.cluster.control import read_status
from gridcep.runtime.cluster.live.server import ClusterServer, EngineMaker
from gridcep.runtime.live.supervision import SENSORS, Supervision
from tests.quality import test_live_sensors as sensors
from tests.runtime.cluster.rig import site

TOPOLOGY = """
nodes: {field: {cpu: 0.1}, hub: {cpu: 10}, control: {cpu: 0.1}}
links: [{a: field, b: hub, latency: 1 ms}, {a: hub, b: control, latency: 1 ms}]
producers: {L: field}
consumers: {Counted: control}
"""


class Deployed(sensors.Site):
    topology = None

    def start(self):
        self.fleet, placer = site(self.topology)
        supervision, maker = Supervision(Setup()), EngineMaker(self.fleet, placer)
        self.server = ClusterServer(
            self.settings, supervision.engine_maker(maker), supervision, lambda: self.now
        )
        self.server.maker = maker
        self.server.__enter__()
        return self


@pytest.mark.parametrize("topology", [None, TOPOLOGY], ids=["strata", "net"])
def test_a_handover_of_sensors_survives_a_lost_worker_and_a_lost_driver(tmp_path, topology):
    rig = Deployed(tmp_path)
    rig.topology = topology
    try:
        rig.start().send(SENSORS, sensors.advert("dear", 900))
        rig.work(range(2))
        rig.fleet.kill("hub" if topology else "worker-2")
        rig.work(range(2, 4))
        assert rig.status()["engine"]["recoveries"] == 1
        rig.send(SENSORS, sensors.advert("cheap"))
        before = rig.quality
        rig.crash()
        assert rig.start().quality == before
        rig.work(range(4, 12))
        assert rig.results("Counted") == [("a", 10, False)]
        assert rig.on == {"cheap"}
        assert read_status(rig.settings.state)["running"]
    finally:
        rig.crash()
    assert not read_status(rig.settings.state)["running"]
