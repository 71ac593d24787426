"""Decides for each stage of a plan whose saved state it takes over."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from gridcep.state.manifest import Entry, Manifest


def pair(old: Manifest, new: Manifest) -> tuple[dict[str, str], dict[str, str]]:
    """By the labels of new stages: the old ones whose state they take, and those whose place they take.

    That is a stage of the same query, or of one that is gone and so may have been renamed, or one that is
    the same in every respect. What follows an operator that starts afresh does so too.
    """
    present = {name.casefold() for name in new.queries}
    index: dict[Hashable, list[str]] = defaultdict(list)
    for label, entry in old.stages.items():
        for key in _keys(entry, orphan=any(query not in present for query, _ in entry.names)):
            index[key].append(label)
    origins: dict[str, str] = {}
    forerunners: dict[str, str] = {}
    afresh: set[str] = set()
    for label, entry in new.stages.items():
        if not afresh.isdisjoint(entry.inputs):
            afresh.add(label)
            continue
        named = dict.fromkeys(each for key in _keys(entry, orphan=True) for each in index.get(key, ()))
        fit = [each for each in named if _serves(old, old.stages[each], entry)]
        if named:
            best = forerunners[label] = max(fit or named, key=lambda each: _likeness(old.stages[each], entry))
            if fit and old.stages[best].version == entry.version:
                origins[label] = best
        if not (fit or entry.role in ("select", "union") or (named and entry.refills)):
            afresh.add(label)
    return origins, forerunners


def _keys(entry: Entry, *, orphan: bool) -> Iterator[Hashable]:
    for query, _ in entry.names:
        yield entry.signature, query
    if entry.role == "source":
        yield entry.signature
    yield entry.signature, entry.events, tuple(entry.columns.items())
    if orphan:
        yield entry.signature, entry.events, None


def _serves(old: Manifest, earlier: Entry, entry: Entry) -> bool:
    return {*earlier.needs, *old.input_columns(earlier).values()}.issuperset(entry.needs)


def _likeness(earlier: Entry, entry: Entry) -> tuple[bool, ...]:
    return (
        not dict(earlier.names).keys().isdisjoint(dict(entry.names)),
        earlier.events == entry.events,
        set(earlier.columns.values()) == set(entry.columns.values()),
        not set(earlier.names).isdisjoint(entry.names),
    )
