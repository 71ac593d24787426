"""Queue depth over time, in a bounded number of points."""

from gridcep.model.time import MILLISECOND
from gridcep.simulation.devices import Devices

_MOST_POINTS = 400


class History:
    """Each point holds, for the nodes that had any, the most events queued since the point before."""

    def __init__(self, devices: Devices) -> None:
        self.points: list[tuple[int, dict[str, int]]] = []
        self._devices = devices
        self._step = 10 * MILLISECOND

    def record(self, now: int, *, last: bool = False) -> None:
        if self.points and now < self.points[-1][0] + self._step and not last:
            return
        depths = {}
        for name, device in self._devices.by_name.items():
            if device.deepest_queue:
                depths[name], device.deepest_queue = device.deepest_queue, 0
        self.points.append((now, depths))
        if len(self.points) > _MOST_POINTS:
            first, *rest = self.points
            pairs = zip(rest[::2], rest[1::2], strict=True)
            self.points = [first, *((time, _deeper(early, late)) for (_, early), (time, late) in pairs)]
            self._step = max(2 * self._step, (now - first[0]) // _MOST_POINTS)


def _deeper(early: dict[str, int], late: dict[str, int]) -> dict[str, int]:
    return early | {name: max(depth, early.get(name, 0)) for name, depth in late.items()}
