"""Scenarios of live deployments on the cluster of `on_ray.py`, through commands and the HTTP API alone."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.fleet.fleets import RULES, program, random_fleet
from tests.fleet.fleets import rows as fleet_rows
from tests.runtime.cluster import rig
from tests.runtime.cluster.ray_rig import Deployment, eventually, frozen, gridcep
from tests.services import Mosquitto, free_port

LINE = rig.line_of_three(rig.SPECULATORS)
MATCHER = "Speculation.situation"
NEVER = """CREATE STREAM Never AS SELECT a.ts FROM SEQUENCE (Trade a, Trade b WHERE side = 'swap')
    WITHIN 1 DAY QOS memory <= 20 EVENTS"""


def trades(count):
    """The last one matches nothing, and settles all before it."""
    rows = rig.trades(count - 1)
    return [*rows, {**rows[-1], "ts": rows[-1]["ts"] + 600, "value": 1}]


def counted(rows):
    return Counter(json.dumps(row) for row in rows)


def by_run(folder, rows, query, sql=None):
    app = folder / "reference.sql"
    app.write_text(sql or (folder / "app.sql").read_text())
    done = gridcep(
        "run", app, "-i", rig.write_csv(folder / "t.csv", rows), "--select", query, "--format=jsonl"
    )
    assert done.stdout, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def finish(deployment, expected):
    """Stops it once it has given these results, by query. It must have given no others."""
    eventually(lambda: all(len(deployment.results(query)) >= len(rows) for query, rows in expected.items()))
    deployment.stop()
    for query, rows in expected.items():
        assert counted(deployment.results(query)) == counted(rows), query


def refusals(nodes, folder):
    app = rig.EXAMPLES / "speculators"
    without_token = {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    cases = [
        (nodes.address, without_token, "RAY_AUTH_TOKEN_PATH"),
        (nodes.address, {**without_token, "RAY_AUTH_TOKEN": "0" * 64}, "token is missing or incorrect"),
        (f"127.0.0.1:{free_port()}", os.environ, "nothing answers there"),
        ("127.0.0.1", os.environ, "HOST:PORT"),
    ]

    def attempt(case):
        address, variables, _ = case
        flags = ["-i", app / "Trade.csv", "--ray", address]
        return gridcep("deploy", app / "app.sql", *flags, env={**variables, "HOME": str(folder)})

    with ThreadPoolExecutor(2) as pool:
        for (address, _, cause), done in zip(cases, pool.map(attempt, cases), strict=True):
            assert (done.returncode, done.stdout) == (1, ""), done.stderr
            last = done.stderr.splitlines()[-1]
            assert last.startswith(f"Cannot join the Ray cluster at {address}: "), done.stderr
            assert cause in last and "Traceback" not in done.stderr, done.stderr


def rules_and_why(nodes, folder):
    """In replicas. A worker's process is killed, and then the driver."""
    rows, large = trades(900), "CREATE STREAM Large AS SELECT ts, customer FROM Trade WHERE value > 2500000"
    with Deployment(folder, nodes.address, rig.SPECULATORS, None, "--idle=inf", "--workers=4") as deployment:
        deployment.start().post("Trade", rows[:300])
        assert "in 2 replicas" in deployment.log
        first = eventually(lambda: deployment.results("Speculation"))[0]
        keys = [f"--key={column}={first[column]}" for column in ("customer", "security")]
        why = gridcep("why", "--http", deployment.url, "--query", "Speculation", *keys, "--json")
        assert json.loads(why.stdout)["results"][0]["values"] == first, why.stdout

        changes = deployment.call("queries", large)
        assert (changes["added"], changes["kept"]) == (["Large"], ["Speculation", "SpeculativeCustomer"])
        assert deployment.fetch("queries", "CREATE STREAM Bad AS SELECT nothing FROM Trade")[0] == 400
        deployment.call("queries", NEVER)
        deployment.post("Trade", rows[300:450])
        eventually(lambda: deployment.fetch("healthz") == (503, '{"status":"stalled"}'))
        assert "Never needs more than its memory limit of 20" in deployment.call("status")["stalled"]
        deployment.call("queries/Never", method="DELETE")
        eventually(lambda: deployment.health == "ok")
        nodes.worker("a").kill()
        deployment.post("Trade", rows[450:600])
        eventually(lambda: (now := deployment.engine)["recoveries"] and not now["lost_nodes"])
        deployment.post("Trade", rows[600:700])
        deployment.kill()

        assert gridcep("status", "--state", deployment.state).stdout.startswith("Not running")
        deployment.start().post("Trade", rows[700:])
        expected = {query: by_run(folder, rows, query) for query in ("Speculation", "SpeculativeCustomer")}
        eventually(
            lambda: len(deployment.results("SpeculativeCustomer")) >= len(expected["SpeculativeCustomer"])
        )
        assert deployment.call("queries/SpeculativeCustomer", method="DELETE")["removed"]
        assert not any(name.startswith("SpeculativeCustomer") for name in deployment.engine["units"])
        finish(deployment, {**expected, "Large": by_run(folder, rows[300:], "Large", rig.TRADE + large)})


def own_clocks(nodes, folder):
    """In replicas, with clocks that are hours apart and a meter's backlog. A worker's process is killed."""
    sql = program(rules={name: RULES[name] for name in ("Tamper", "AfterTamper", "Switched")})
    fleet = random_fleet(5, offsets=(-3 * 3600, 3600), pause=20)
    sent = [each.event for each in fleet.sent if each.stream == "R"]
    with Deployment(folder, nodes.address, sql, None, "--workers=4") as deployment:
        deployment.start()
        for first in range(0, len(sent), 10):
            deployment.post("R", sent[first : first + 10])
            if first == 30:
                nodes.worker("a").kill()
        for name in ("Tamper", "AfterTamper", "Switched"):
            wanted = fleet.answer(sql, name)
            assert wanted and eventually(lambda q=name, w=wanted: len(deployment.results(q)) >= w.total())
            assert fleet_rows(deployment.results(name)) == wanted, name
        status = deployment.call("status")
        assert status["engine"]["recoveries"] and not status["clocks"]["R"]["in_order"]
        assert {(query["time"], query["late"]) for query in status["queries"].values()} == {("device", 0)}
        deployment.stop()


def shedding_and_strain(nodes, folder):
    """One query sheds beyond a crossing. Then its worker keeps hanging, and all units leave it."""
    sql = rig.SPECULATORS.replace("security CONSUME;", "security CONSUME QOS latency <= 200 ms;")
    sql += """CREATE STREAM Flip AS SELECT customer, b.ts
        FROM SEQUENCE (Trade a WHERE side = 'buy', Trade b WHERE side = 'sell')
        PARTITION BY customer WITHIN 1 DAY QOS memory <= 10 EVENTS ON OVERLOAD SHED;"""
    rows = trades(8_000)
    with Deployment(folder, nodes.address, sql, LINE, "--idle=inf") as deployment:
        deployment.start()
        homes = {name: unit["worker"] for name, unit in deployment.engine["units"].items()}
        assert (homes["Trade"], homes["Flip.filter"], homes[MATCHER]) == ("a", "b", "b")
        deployment.post("Trade", rows[: (sent := 200)])
        while not any(row["uncertain"] for row in deployment.results("Flip")):
            assert sent < 2_000, "no result is in doubt"
            deployment.post("Trade", rows[sent : (sent := sent + 4)])
            time.sleep(0.05)
        engine = deployment.engine
        assert {name.partition(".")[0] for name, unit in engine["units"].items() if unit["shed"]} == {"Flip"}
        assert engine["shed"] > 0
        assert "gridcep_shed_total 0.0" not in deployment.fetch("metrics")[1]

        worker = nodes.worker("b")

        def is_reported():
            return deployment.health == "degraded" and "b has not answered" in deployment.log

        def hold_up(wait):
            nonlocal sent
            with ThreadPoolExecutor(1) as pool, frozen([worker]):
                posting = pool.submit(deployment.post, "Trade", rows[sent : (sent := sent + 50)])
                wait()
            posting.result()
            time.sleep(0.1)

        hold_up(lambda: time.sleep(0.6))
        hold_up(lambda: eventually(is_reported))
        while "Moved with their state" not in deployment.log:
            assert sent < 7_000, "nothing has moved"
            hold_up(lambda: time.sleep(0.6))
        deployment.wait_for("b answers again.")
        engine = deployment.engine
        assert engine["units"][MATCHER]["worker"] != "b"
        assert (engine["recoveries"], engine["lost_nodes"]) == (0, [])
        rows = [*rows[: sent + 200], rows[-1]]
        deployment.post("Trade", rows[sent:])
        finish(deployment, {"Speculation": by_run(folder, rows, "Speculation")})


def sizing(nodes, folder):
    """The second stratum has nearly all the work, since each of its events is tried on every open match."""
    sql = f"""{rig.TRADE} CREATE STREAM Spaced AS SELECT * FROM Trade THROTTLE 1 SECOND PER customer;
        CREATE STREAM Undone AS SELECT * FROM Spaced MATCH_RECOGNIZE (
            PARTITION BY customer ORDER BY ts MEASURES count(B.value) AS steps AFTER MATCH SKIP TO NEXT ROW
            PATTERN (A B*? C) WITHIN INTERVAL '30' DAY DEFINE C AS value + A.value = 0);"""
    customers, seconds = [f"c{number}" for number in range(8)], 0
    with Deployment(
        folder, nodes.address, sql, None, "--idle=inf", "--workers=4", "--no-evidence"
    ) as deployment:

        def post(count, value=None):
            nonlocal seconds
            span = range(seconds, seconds := seconds + count)
            rows = [
                {"ts": 1_767_225_600 + 2 * at, "customer": customer, "value": value or 100 + at}
                for at in span
                for customer in customers
            ]
            deployment.post("Trade", rows)

        def workers():
            units = deployment.engine["units"].items()
            return {unit["worker"] for name, unit in units if name.startswith("Undone.match")}

        deployment.start()
        assert len(workers()) == 1
        while "Sized the strata by their work" not in deployment.log:
            assert seconds < 20_000, "nothing has moved"
            post(250)
        assert len(workers()) == 2
        steps = seconds - 1
        post(2, value=-100)
        finish(deployment, {"Undone": [{"customer": customer, "steps": steps} for customer in customers]})


def sensors(nodes, folder):
    example = rig.EXAMPLES / "trespass"
    topology = """
        nodes: {c: {cpu: 0.05}, a: {cpu: 0.05}, b: {cpu: 10}}
        links: [{a: a, b: b, latency: 1 ms}, {a: b, b: c, latency: 1 ms}]
        producers: {Location: a}
        consumers: {Trespass: c}
        sensors: {controller: {retry: 1 s}}"""
    sql = (example / "app.sql").read_text().replace("SELECT person, ts", "SELECT person, sensor, ts")
    sql += "CREATE STREAM Control AS SELECT source, kind FROM QualityEvents;"
    with ExitStack() as stack:
        broker = Mosquitto(folder).start()
        stack.callback(broker.stop)
        commands = broker.collect("commands/#")
        flags = ["-i", f"Location={broker.url('location')}", "--sensors", broker.url("sensors/#")]
        flags += ["--commands", broker.url("commands/{source}")]
        deployment = stack.enter_context(Deployment(folder, nodes.address, sql, topology, *flags)).start()

        def switch_on(name, power):
            flags = ["--power", power, "--accuracy=0.5", "--interval=300", "--host=127.0.0.1"]
            command = [sys.executable, example / "sensor.py", name, *flags, "--port", broker.port]
            process = stack.enter_context(subprocess.Popen(list(map(str, command))))
            stack.callback(process.kill)
            return process

        def serves(name):
            seen = len(deployment.results("Trespass"))
            eventually(lambda: name in [row["sensor"] for row in deployment.results("Trespass")[seen:]])

        def last_command(name):
            sent = [json.loads(each.payload) for each in commands if each.topic == f"commands/{name}"]
            return max(sent, key=lambda command: command["command"])["action"] if sent else None

        camera = switch_on("camera", 374)
        serves("camera")
        switch_on("lte", 1634)
        eventually(lambda: last_command("lte"))
        camera.kill()
        serves("lte")
        eventually(lambda: {"source": "camera", "kind": "unreachable"} in deployment.results("Control"))
        assert ("camera", "lte") in [(s["from"], s["to"]) for s in deployment.call("quality")["switches"]]
        assert len({unit["worker"] for unit in deployment.engine["units"].values()}) > 1

        nodes.worker("a").kill()
        eventually(lambda: deployment.engine["recoveries"])
        serves("lte")
        switch_on("rfid", 100)
        serves("rfid")
        eventually(lambda: last_command("lte") == "off")
        deployment.stop()
        assert set(counted(deployment.results("Trespass")).values()) == {1}


def suspension(nodes, folder):
    """The lost node comes back with another version at first, and then with the right one."""
    window = "FROM TABLE(TUMBLE(TABLE Trade, DESCRIPTOR(ts), INTERVAL '1' MINUTE)) GROUP BY window_start"
    counting = f"SELECT window_start, count(*) AS n {window}, window_end"
    sql = f"""{rig.TRADE} CREATE STREAM Routine AS {counting}, side QOS priority = 8;
        CREATE STREAM Urgent AS {counting} QOS priority = 1;"""
    topology = """
        nodes: {a: {memory: 1500}, b: {memory: 1500}}
        links: [{a: a, b: b, latency: 1 ms}]
        producers: {Trade: a}
        demands: {Routine: {memory: 1000}, Urgent: {memory: 1000}}"""
    (other := folder / "other" / "gridcep-0.0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: gridcep\nVersion: 0.0.1\n")
    refusal = "The Ray node of b cannot take part: it has gridcep 0.0.1"
    rows = trades(600)
    with Deployment(folder, nodes.address, sql, topology, "--idle=inf") as deployment:

        def status():
            return gridcep("status", "--state", deployment.state).stdout

        deployment.start().post("Trade", rows[:200])
        eventually(lambda: deployment.results("Routine"))
        eventually(lambda: deployment.health == "ok")
        nodes.kill("b")
        deployment.wait_for("cannot hold everything. Suspended: Routine.")
        eventually(lambda: deployment.health == "degraded")
        deployment.post("Trade", rows[200:400])
        text = eventually(lambda: "Suspended: Routine." in (text := status()) and text)
        assert text.startswith("Running (degraded)") and "Nodes without a worker: b." in text
        assert deployment.engine["suspended"] == ["Routine"]
        assert "gridcep_suspended 1" in deployment.fetch("metrics")[1]

        paths = filter(None, [str(other.parent), os.environ.get("PYTHONPATH")])
        nodes.start("b", PYTHONPATH=os.pathsep.join(paths))
        nodes.mend()
        deployment.wait_for(refusal)
        assert deployment.health == "degraded"
        flags = ["--topology", folder / "net.yaml", "-i", rig.write_csv(folder / "t.csv", rows)]
        first_start = gridcep("deploy", folder / "app.sql", "--ray", nodes.address, *flags)
        assert first_start.returncode == 2 and first_start.stderr.startswith(refusal), first_start.stderr

        nodes.kill("b")
        nodes.start("b")
        eventually(lambda: deployment.health == "ok")
        assert "Running again, with empty state: Routine." in deployment.log
        deployment.post("Trade", rows[400:])
        afterwards = by_run(folder, rows[400:], "Routine")[:-1]
        eventually(lambda: all(row in deployment.results("Routine") for row in afterwards))
        finish(deployment, {"Urgent": by_run(folder, rows, "Urgent")[:-1]})


def frozen_node(nodes, folder):
    """It holds the subscription and the matcher, and wakes with calls to answer once both have moved."""
    rows, topology = trades(1_200), LINE.replace("Trade: a", "Trade: b")
    with ExitStack() as stack:
        broker = Mosquitto(folder, "max_queued_messages 0").start()
        stack.callback(broker.stop)
        flags = ["--idle=inf", "-i", f"Trade={broker.url('trades')}"]
        deployment = stack.enter_context(Deployment(folder, nodes.address, rig.SPECULATORS, topology, *flags))
        deployment.start()

        def publish(start, end):
            broker.publish("trades", rows[start:end])
            eventually(lambda: deployment.call("status")["events"]["Trade"]["accepted"] == end)

        publish(0, 300)
        assert deployment.worker_of(MATCHER) == "b"
        sleepers = nodes.processes("b")
        with frozen(sleepers):
            nodes.abandon("b")
            deployment.post("Trade", rows[300:400])
            publish(400, 700)
            assert deployment.worker_of(MATCHER) != "b"
            assert "b is lost: " in deployment.log
        publish(700, 900)
        eventually(lambda: nodes.have_ended(sleepers))
        assert deployment.engine["lost_nodes"] == ["b"]
        nodes.start("b")
        eventually(lambda: deployment.worker_of("Trade") == "b")
        publish(900, 1_200)
        finish(deployment, {"Speculation": by_run(folder, rows, "Speculation")})


def hung_worker(nodes, folder):
    """Its process is stopped on a healthy node: until it is replaced, and then across `gridcep stop`."""
    rows, other = trades(600), rig.TRADE.replace("Trade", "Other")
    sql = f"{rig.SPECULATORS} {other} CREATE STREAM Copy AS SELECT ts FROM Other;"
    topology = f"{LINE}  Other: c\nconsumers: {{Copy: c, SpeculativeCustomer: c}}"
    with Deployment(folder, nodes.address, sql, topology, "--idle=inf") as deployment:
        deployment.start().post("Trade", rows[:200])
        assert (deployment.worker_of(MATCHER), deployment.worker_of("Copy.project")) == ("b", "c")
        sleeper = nodes.worker("b")
        with frozen([sleeper]):
            deployment.post("Trade", rows[200:300])
            deployment.post("Other", rows[:10])
            eventually(lambda: len(deployment.results("Copy")) == 10)
            assert deployment.engine["recoveries"] == 0
            eventually(lambda: deployment.health == "degraded")
            assert deployment.fetch("queries/Copy", method="DELETE")[0] == 503
            deployment.wait_for("b is lost: it hangs on a healthy node, and is replaced.")
            eventually(lambda: deployment.engine["recoveries"] and deployment.health == "ok")
            eventually(lambda: nodes.have_ended([sleeper]))
        assert deployment.worker_of(MATCHER) == "b"
        with frozen([nodes.worker("b")]):
            deployment.post("Trade", rows[300:400])
            deployment.stop()
            assert deployment.log.count("is lost") == 1
        deployment.start().post("Trade", rows[400:])
        finish(deployment, {"Speculation": by_run(folder, rows, "Speculation", rig.SPECULATORS)})


def lost_head(nodes, folder):
    """It ends the cluster. The deployment goes on with a private one."""
    rows = trades(600)
    with Deployment(folder, nodes.address, rig.SPECULATORS, None, "--idle=inf", "--workers=2") as deployment:
        # By default Ray waits a minute for its head.
        deployment.env["RAY_gcs_rpc_server_reconnect_timeout_s"] = "5"
        deployment.start().post("Trade", rows[:200])
        with frozen([nodes.head]):
            deployment.wait_for("Ray's head has not answered")
            eventually(lambda: deployment.health == "degraded")
            deployment.post("Trade", rows[200:300])
            nodes.kill("c")
        assert deployment.process.wait(200) == 1
        assert "Traceback" not in deployment.log
        assert (folder / "stdout").read_text() == ""
        deployment.address = "local"
        deployment.start().post("Trade", rows[300:])
        finish(deployment, {"Speculation": by_run(folder, rows, "Speculation")})
