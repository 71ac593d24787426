from tests.console.consoles import placement_running
from tests.services import wait_until


def test_one_node_shows_the_status_and_the_units_of_all_that_answer(tmp_path):
    with placement_running(tmp_path, dead=["west"]) as (fleet, client):
        wait_until(lambda: client.get("/status").json()["nodes"]["hub"])
        nodes = client.get("/status").json()["nodes"]
        assert nodes["west"] is None
        assert (nodes["east"]["health"], nodes["east"]["events"]["Cover"]["accepted"]) == ("ok", 5)

        def summary():
            return client.get("/console/pulse").json()["summary"] or {"elsewhere": None}

        wait_until(lambda: summary()["elsewhere"] == ["west"])
        assert [node["health"] for node in summary()["nodes"]] == ["ok", "ok", "ok", None]
        assert summary()["streams"]["Cover"]["events"] == 5
        shown = {unit["name"] for unit in client.get("/console/units").json()}
        assert shown == {unit.name for unit in fleet.deployment.units if unit.node != "west"}
