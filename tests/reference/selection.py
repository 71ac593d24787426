"""The paper's choice of sources, by trying every assignment.

A source is a dict: name, stream, targets, configurations {name: (power, accuracy)}, capacity, budget.
A query is a dict: stream, priority, limit. Its policy is accuracy < limit.
An assignment gives each (stream, target) a (source name, configuration), or None.
"""

import itertools


def assignments(sources):
    feeds = sorted({(source["stream"], target) for source in sources for target in source["targets"]})
    choices = [
        [None]
        + [
            (source["name"], configuration)
            for source in sources
            if source["stream"] == stream and target in source["targets"]
            for configuration in source["configurations"]
        ]
        for stream, target in feeds
    ]
    return [dict(zip(feeds, picked, strict=True)) for picked in itertools.product(*choices)]


def score(assignment, sources, queries, budgets, weights, costs, current):
    """Lower is better; None if it is not allowed. `current` is the assignment before."""
    by_name = {source["name"]: source for source in sources}
    picks = [pick for pick in assignment.values() if pick]
    running = set(picks)
    if len(running) > len({name for name, _ in running}):
        return None
    if any(picks.count(pick) > (by_name[pick[0]]["capacity"] or len(picks)) for pick in running):
        return None
    power = {name: by_name[name]["configurations"][configuration][0] for name, configuration in running}
    for budget, limit in budgets.items():
        if sum(drawn for name, drawn in power.items() if by_name[name]["budget"] == budget) > limit:
            return None

    misses = {priority: [0, 0, 0] for priority in range(1, 10)}
    monitoring = 0
    for feed, pick in assignment.items():
        for query in (query for query in queries if query["stream"] == feed[0]):
            own = misses[query["priority"]]
            if pick is None:
                own[0] += 1
                own[1] += 1
                continue
            accuracy = by_name[pick[0]]["configurations"][pick[1]][1]
            if not accuracy < query["limit"]:
                own[0] += 1
                own[2] += round(1000 * (accuracy - query["limit"]) / query["limit"])
            stays = current.get(feed) and current[feed][0] == pick[0]
            monitoring += (
                (0 if stays else costs["switching"])
                + costs["analysis"]
                + costs["window"]
                + costs["assignment"]
            )
    read = {query["stream"] for query in queries}
    unserved = sum(pick is None for feed, pick in assignment.items() if feed[0] in read)
    return (*misses.values(), unserved, round(weights[0] * sum(power.values()) + weights[1] * monitoring, 6))


def best_score(sources, *arguments):
    scores = (score(assignment, sources, *arguments) for assignment in assignments(sources))
    return min(each for each in scores if each is not None)
