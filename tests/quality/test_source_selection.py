import random

import pytest

from gridcep.model.time import MINUTE
from gridcep.quality.adverts import Advert, Configuration, Confirmation, Costs, Leave, Tuning
from gridcep.quality.agents import with_agents
from gridcep.quality.controller import Controller
from tests.events import plan_of
from tests.reference import selection as reference


def controller_for(queries, tuning, streams=("A", "B")):
    declared = [f"CREATE STREAM {name} (ts TIMESTAMP, unit TEXT, sensor TEXT) TIME ts;" for name in streams]
    asked = [
        f"CREATE STREAM Q{number} AS SELECT unit FROM {query['stream']} WHERE unit <> '{number}' "
        f"QOS priority = {query['priority']} QUALITY accuracy < {query['limit']};"
        for number, query in enumerate(queries)
    ]
    return Controller(with_agents(plan_of("".join(declared + asked))), tuning)


def source(name, stream, targets, capacity=None, budget=None, **configurations):
    return locals()


def advert(source):
    configurations = {
        name: Configuration(power, {"interval": 1000.0, "accuracy": accuracy})
        for name, (power, accuracy) in source["configurations"].items()
    }
    limits = {"capacity": source["capacity"], "budget": source["budget"]}
    return Advert(
        source["name"], source["stream"], configurations, "unit", tuple(source["targets"]), **limits
    )


def choices(controller):
    streams = controller.knowledge.streams.values()
    return {feed.key: feed.choice for stream in streams for feed in stream.feeds.values()}


def decide(sources, queries, **tuning):
    controller = controller_for(queries, Tuning(**tuning))
    for each in sources:
        controller.receive(advert(each), 0)
    controller.tick(0)
    return controller


def random_source(chance, name):
    stream = chance.choice("AAB")
    targets = chance.sample("xyz" if stream == "A" else "x", chance.randint(1, 3) if stream == "A" else 1)
    offers = {c: (chance.randint(1, 60), chance.randint(1, 6)) for c in "fg"[: chance.randint(1, 2)]}
    return source(
        name, stream, targets, chance.choice([None, 1, 2]), chance.choice([None, "p", "q"]), **offers
    )


@pytest.mark.parametrize("seed", range(60))
def test_every_decision_is_as_good_as_the_best_of_all_assignments(seed):
    chance = random.Random(seed)
    sources = [random_source(chance, f"s{number}") for number in range(4)]
    queries = [
        {
            "stream": chance.choice("AB"),
            "priority": chance.choice([1, 2, 5, 9]),
            "limit": chance.randint(2, 6),
        }
        for _ in range(chance.randint(1, 4))
    ]
    budgets = {name: chance.randint(10, 90) for name in "pq"}
    weights = chance.choice([1, 0.5]), chance.choice([0, 1, 3])
    costs = {name: chance.randint(0, 8) for name in vars(Costs())}
    tuning = {"system_weight": weights[0], "monitoring_weight": weights[1], "costs": Costs(**costs)}
    controller, before = decide(sources, queries, budgets=budgets, **tuning), {}
    for step in range(4):
        chosen = choices(controller)
        offered = {(each["stream"], target) for each in sources for target in each["targets"]}
        assert not any(pick for feed, pick in chosen.items() if feed not in offered)
        rest = queries, budgets, weights, costs, before
        served = {feed: chosen[feed] for feed in offered}
        assert reference.score(served, sources, *rest) == reference.best_score(sources, *rest)
        before = chosen
        if step % 2:
            sources.append(random_source(chance, f"t{step}"))
            controller.receive(advert(sources[-1]), 0)
        else:
            controller.receive(Leave(sources.pop(chance.randrange(len(sources)))["name"]), 0)
        controller.tick(0)


def test_a_shared_source_is_paid_for_once():
    sources = [source(f"own-{t}", "A", t, on=(300, 1)) for t in "xy"] + [
        source("camera", "A", "xy", on=(500, 1))
    ]
    controller = decide(sources, [{"stream": "A", "priority": 5, "limit": 2}] * 3)
    assert set(choices(controller).values()) == {("camera", "on")}


@pytest.mark.parametrize(("urgent", "routine"), ["AB", "BA"])
def test_the_urgent_query_gets_the_energy(urgent, routine):
    sources = [source(s.lower(), s, "x", budget="phone", fine=(800, 1), rough=(100, 5)) for s in "AB"]
    queries = [{"stream": urgent, "priority": 1, "limit": 2}] + [
        {"stream": routine, "priority": 2, "limit": 2}
    ] * 5
    controller = decide(sources, queries, budgets={"phone": 1000})
    assert choices(controller)[urgent, "x"][1] == "fine"
    assert choices(controller)[routine, "x"][1] == "rough"
    assert controller.verdicts.proposal("Q0") is None
    assert controller.verdicts.proposal("Q1").policy == "accuracy <= 5"


def test_a_change_solves_only_what_it_can_reach_and_trivial_choices_need_no_solver():
    shared = [source(f"shared{n}", "A", "xy", on=(100 + n, 1)) for n in range(3)]
    private = [source(f"private{n}", "B", [str(n // 2)], on=(100 + n, 1)) for n in range(100)]
    controller = decide(shared + private, [{"stream": s, "priority": 5, "limit": 2} for s in "AB"])
    selector = controller.planner.selector
    assert (selector.needs_solved, selector.programs_solved) == (52, 1)
    controller.receive(Leave("private0"), 0)
    controller.tick(0)
    assert (selector.needs_solved, selector.programs_solved) == (53, 1)
    controller.receive(Leave("shared0"), 0)
    controller.tick(0)
    assert (selector.needs_solved, selector.programs_solved) == (55, 2)


def test_a_target_that_no_source_names_any_more_is_missed_and_then_forgotten():
    controller = decide(
        [source(t, "A", t, on=(1, 1)) for t in "xy"], [{"stream": "A", "priority": 5, "limit": 2}]
    )
    for name in "xy":
        controller.receive(Confirmation(name, controller.knowledge.sensors[name].command), 0)
    controller.receive(Leave("y"), 0)
    controller.tick(0)
    assert controller.verdicts.proposal("Q0").cause == "no source can observe y"
    controller.tick(10 * MINUTE)
    assert list(choices(controller)) == [("A", "x")]
