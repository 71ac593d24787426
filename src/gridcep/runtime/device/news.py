"""Which news of devices is worth its bytes on a link. A filter drops events, but not the news of them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gridcep.compute.hashing import hash_keys
from gridcep.model.events import Batch, times
from gridcep.node.clocks import DOUBT, PROVEN, Clocks, DeviceTimes
from gridcep.plan.devices import Timekeeping, map_devices
from gridcep.runtime.device.region import Region

# Past this many, the earliest are forgotten. Their events then wait as those of a quiet device do.
_MOST_AWAITED = 16_384


class NewsFilter:
    """For a channel to a stage that puts events in order.

    A rule of one stream that has no deadlines needs a device's time only to let its events through. So it
    is `sparing`: it hears of a device from one of its events until the device's time has passed that.
    """

    def __init__(self, timekeeping: Timekeeping, port: int, *, sparing: bool) -> None:
        self._timekeeping, self._port, self._sparing = timekeeping, port, sparing
        # Those of all channels to the same unit, since an event also waits for the other branches.
        self.siblings: Sequence[NewsFilter] = ()
        # The hashes of devices, sorted, and the time of each one's latest event.
        self._devices, self._times = np.empty(0, np.uint64), np.empty(0, np.int64)

    def note(self, batch: Batch) -> None:
        if self._sparing:
            devices = hash_keys([batch.column(name) for name in self._timekeeping.device])
            for each in self.siblings:
                each._await(devices, times(batch))

    def trimmed(self, clocks: Clocks) -> Clocks:
        own = (self._needed(news) for news in clocks.devices)
        return clocks._replace(devices=tuple(news for news in own if news is not None and len(news.values)))

    def _await(self, devices: np.ndarray, moments: np.ndarray) -> None:
        devices, moments = np.append(self._devices, devices), np.append(self._times, moments)
        latest = np.argsort(moments)[::-1][:_MOST_AWAITED]
        self._devices, firsts = np.unique(devices[latest], return_index=True)
        self._times = moments[latest[firsts]]

    def _needed(self, news: DeviceTimes) -> DeviceTimes | None:
        number = self._timekeeping.branch_of(self._port, news.branch, news.key)
        if number is None or not self._sparing:
            return None if number is None else news
        devices = hash_keys([news.devices[at] for at in self._timekeeping.branches[number].places])
        rows = np.flatnonzero(np.isin(devices, self._devices))
        places, values = self._devices.searchsorted(devices[rows]), news.values[rows]
        done = places[(values[:, PROVEN] > self._times[places]) & (values[:, DOUBT] == 0)]
        self._devices, self._times = np.delete(self._devices, done), np.delete(self._times, done)
        return news.take(rows)


def news_filters(region: Region) -> dict[str, NewsFilter]:
    """By the name of an outgoing channel."""
    stages, kept = {stage.id: stage for stage in region.plan.stages}, map_devices(region.plan).stages
    filters, by_unit = {}, defaultdict[str, list[NewsFilter]](list)
    for flow in region.outgoing:
        unit = region.deployment.by_name.get(flow.receiver or "")
        if unit is None or not (own := kept[unit.stage]).orders:
            continue
        ports = [port for port, senders in enumerate(unit.inputs) for _ in senders]
        ways = [each for each in region.outgoing if each.receiver == flow.receiver]
        # Each branch must leave this node by a channel of its own.
        is_whole = len({ports[each.in_channel] for each in ways}) == len(ways) == len(own.branches)
        is_prompt = own.one_stream and not (own.passes_on or stages[unit.stage].waits_sometimes)
        filters[flow.name] = found = NewsFilter(own, ports[flow.in_channel], sparing=is_whole and is_prompt)
        found.siblings = by_unit[unit.name]
        by_unit[unit.name].append(found)
    return filters
