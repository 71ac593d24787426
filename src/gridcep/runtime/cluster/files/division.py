"""Finds an input's files on the nodes, and divides them into portions, each of which has one reader."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gridcep.model.errors import DataError
from gridcep.runtime.cluster.files import stamps
from gridcep.runtime.cluster.files.readers import Division, Files, Portion, stripes_of
from gridcep.runtime.cluster.files.stamps import Stamp
from gridcep.runtime.cluster.origins import origins_in
from gridcep.runtime.cluster.placers import Placer, TopologyPlacer, owners_of
from gridcep.runtime.cluster.worker import Executor, WorkerPool

_SHOWN = 3
# Without a topology each reader calls each replica, and the driver follows every call. More only slow it.
_MOST_READERS = 8


def divide(
    files: Files, pool: WorkerPool, placer: Placer, saved: Division | None, *, spread: bool
) -> Division:
    """`saved` stands if its files are still the input. Without a topology, `spread` allows many readers."""
    owners = owners_of(pool.workers)
    request = repr((list(files.paths), list(files.nodes)))
    saved = saved if saved is not None and saved.request == request else None
    view = _View(files, pool, saved.files if saved else ())
    entry = placer.entry(files.name, pool.workers)
    if isinstance(placer, TopologyPlacer):
        producers = origins_in(placer.topology, files.name)
        sought = [producers if node is None else [node] for node in files.pinned]
    else:
        producers = pool.workers[entry][:1]
        sought = [producers] * len(files.paths)
    lost = tuple(dict.fromkeys(node for nodes in sought for node in nodes if node not in owners))
    # A checkpoint of the first format names no files. Its fingerprint tells whether these are the ones.
    stand_ins = {node: entry for node in producers[:1] if node in lost and saved is None}
    found = [view.distinct(index, nodes, stand_ins | owners) for index, nodes in enumerate(sought)]
    seen = [pair for pairs in found for pair in pairs]
    if saved is not None and _still_stands(saved, files, view, [stamp for _, stamp in seen], lost):
        return saved
    for index, nodes in enumerate(sought):
        if not found[index]:
            raise view.absence(index, nodes, owners)
    every = tuple(stamp for _, stamp in seen)
    if isinstance(placer, TopologyPlacer):
        readers: Sequence[str] = [node for node, _ in seen]
    else:
        # The later strata have the least to do.
        others = [node for node in reversed(placer.nodes) if node in owners and node != producers[0]]
        helpers = [producers[0], *others] if spread else producers
        seers = [[node for node in helpers if node in producers or view.has(owners[node], s)] for s in every]
        seers = [nodes[:_MOST_READERS] for nodes in seers]
        if len(every) == 1 and len(seers[0]) > 1:
            count = pool.ask({entry: partial(_count_stripes, files=files, stamp=every[0])})[entry]
            nodes = seers[0][:count]
            return Division(
                request, every, tuple(Portion(n, (0,), (i, len(nodes))) for i, n in enumerate(nodes))
            )
        readers = _in_turn(seers)
    portions: dict[str, list[int]] = defaultdict(list)
    for index, node in enumerate(readers):
        portions[node].append(index)
    is_own = len(portions) > 1 or any(files.nodes)
    return Division(
        request, every, tuple(Portion(n, tuple(own)) for n, own in portions.items()), is_own, lost
    )


def lost_file(files: Files, node: str, stamp: Stamp) -> DataError:
    return DataError(
        f"{node} is lost, and no other node has its file {stamp.path} of {files.name}. "
        "Once it is back, the same command goes on from the last checkpoint in --state, if it has one."
    )


def describe_division(name: str, division: Division) -> list[str]:
    lines = []
    for portion in division.portions:
        paths = [division.files[index].path for index in portion.files]
        listed = ", ".join(paths[:_SHOWN]) + (f" and {len(paths) - _SHOWN:,} more" if paths[_SHOWN:] else "")
        share = f"1/{portion.stripe[1]} of " if portion.stripe[1] > 1 else ""
        lines.append(f"{portion.node} reads {share}{listed} for {name}.")
    return lines


def _in_turn(seers: Sequence[Sequence[str]]) -> list[str]:
    """Files often follow each other in time, and then only neighbours can be read at once."""
    taken: Counter[str] = Counter()
    readers = []
    for nodes in seers:
        readers.append(min(nodes, key=taken.__getitem__))
        taken[readers[-1]] += 1
    return readers


def _still_stands(
    saved: Division, files: Files, view: "_View", seen: Sequence[Stamp], lost: Sequence[str]
) -> bool:
    missing = [
        (p.node, saved.files[i]) for p in saved.portions for i in p.files if not view.shows(saved.files[i])
    ]
    for node, stamp in missing:
        if node in lost:
            raise lost_file(files, node, stamp)
    known = _by_name(saved.files)
    return not missing and all(any(map(stamp.has_content_of, known[stamp.name])) for stamp in seen)


class _View:
    """What each worker has under the input's paths."""

    def __init__(self, files: Files, pool: WorkerPool, earlier: Sequence[Stamp]) -> None:
        self._pool = pool
        question = partial(_look, patterns=list(files.paths), folder=str(Path.cwd()))
        self._looks = pool.ask(dict.fromkeys(pool.workers, question))
        self._stamps = {
            worker: {stamp.name: stamp for found in looks if isinstance(found, list) for stamp in found}
            for worker, looks in self._looks.items()
        }
        self._add_digests(earlier)

    def has(self, worker: str, stamp: Stamp) -> bool:
        own = self._stamps[worker].get(stamp.name)
        return own is not None and own.has_content_of(stamp)

    def shows(self, stamp: Stamp) -> bool:
        return any(self.has(worker, stamp) for worker in self._stamps)

    def distinct(
        self, pattern: int, nodes: Sequence[str], owners: Mapping[str, str]
    ) -> list[tuple[str, Stamp]]:
        """By name, then in the order of the nodes. A file that several see goes to the first of them."""
        kept: dict[str, list[tuple[str, Stamp]]] = defaultdict(list)
        for node in (node for node in nodes if node in owners):
            found = self._looks[owners[node]][pattern]
            for name in [each.name for each in found] if isinstance(found, list) else ():
                stamp, peers = self._stamps[owners[node]][name], kept[name]
                twins = (
                    at for at, (n, s) in enumerate(peers) if self._is_one(owners[n], s, owners[node], stamp)
                )
                if (twin := next(twins, None)) is None:
                    peers.append((node, stamp))
                elif stamp.size > peers[twin][1].size:
                    peers[twin] = node, stamp
        return [pair for name in sorted(kept) for pair in kept[name]]

    def absence(self, pattern: int, nodes: Sequence[str], owners: Mapping[str, str]) -> DataError:
        looks = (self._looks[owners[node]][pattern] for node in nodes if node in owners)
        error = next(
            (each for each in looks if isinstance(each, DataError)), DataError("Its file is not found.")
        )
        alive, lost = [n for n in nodes if n in owners], [n for n in nodes if n not in owners]
        more = f" and {len(alive) - _SHOWN} more" if alive[_SHOWN:] else ""
        looked = f" Looked on {', '.join(alive[:_SHOWN])}{more}." if alive else ""
        return DataError(error.message + looked + (f" {lost[0]} is lost." if lost else ""), error.place)

    def _is_one(self, worker: str, stamp: Stamp, other_worker: str, other: Stamp) -> bool:
        if stamp.size == other.size or stamp.inode != other.inode:
            return stamp.has_content_of(other)
        # A file on a shared disk may have grown between two looks.
        holder, shorter = (worker, other) if stamp.size > other.size else (other_worker, stamp)
        return self._pool.ask({holder: partial(_is_here, stamp=shorter)})[holder]

    def _add_digests(self, earlier: Sequence[Stamp]) -> None:
        """Only the whole content tells a copy from a file that merely looks like one."""
        known = _by_name({*earlier, *(stamp for own in self._stamps.values() for stamp in own.values())})
        wanted = {
            worker: [
                n for n, s in own.items() if s.sample and any(s.resembles(o) and s != o for o in known[n])
            ]
            for worker, own in self._stamps.items()
        }
        answers = self._pool.ask({w: partial(_digests, names=names) for w, names in wanted.items() if names})
        for worker, digests in answers.items():
            own = self._stamps[worker]
            own |= {name: replace(own[name], digest=digest) for name, digest in digests.items()}


def _by_name(found: Iterable[Stamp]) -> dict[str, list[Stamp]]:
    named: dict[str, list[Stamp]] = defaultdict(list)
    for stamp in found:
        named[stamp.name].append(stamp)
    return named


def _look(worker: Executor, patterns: Sequence[str], folder: str) -> list[list[Stamp] | DataError]:
    worker.enter(folder)
    return stamps.look(patterns)


def _digests(worker: Executor, names: Sequence[str]) -> dict[str, str]:
    return {name: stamps.digest_of(name) for name in names}


def _is_here(worker: Executor, stamp: Stamp) -> bool:
    return stamps.is_here(stamp)


def _count_stripes(worker: Executor, files: Files, stamp: Stamp) -> int:
    return stripes_of(files, stamp)
