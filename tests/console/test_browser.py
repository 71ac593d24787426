import json
import re
from contextlib import ExitStack, contextmanager

import pytest

from gridcep.connectors.topology.network import parse_topology
from gridcep.demo.feeder import packaged
from gridcep.demo.living import LivingFeeder
from gridcep.runtime.cluster.live.server import EngineMaker
from tests.console.browsers import chromium, find_chromium
from tests.console.consoles import (
    event,
    make_trouble,
    placement_running,
    plain_server,
    plain_settings,
    post,
    rule_names,
    running,
)
from tests.runtime.cluster.rig import site

expect = pytest.importorskip(
    "playwright.sync_api", reason="missing service: playwright is not installed"
).expect

VIEWS = (
    "overview",
    "alerts",
    "alarms",
    "requirements",
    "clocks",
    "sensors",
    "graph",
    "network",
    "rules",
    "why",
)
SURGE = "CREATE STREAM Surge AS\nSELECT meter, voltage FROM Reading\nWHERE voltage > 253"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'


@pytest.fixture(scope="module")
def browser():
    if find_chromium() is None:
        pytest.skip("missing service: chromium is not installed")
    expect.set_options(timeout=30_000)
    with chromium() as launched:
        yield launched


@contextmanager
def opened(browser, client):
    """A page that must raise no error, break no content policy, and ask no other server."""
    home, faults = str(client.base_url), []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(home)
        yield page
    assert faults == []


@pytest.fixture
def client(tmp_path):
    with running(plain_server(tmp_path)) as client:
        yield client


@pytest.fixture
def page(browser, client):
    with opened(browser, client) as page:
        yield page


def go(page, view):
    entry = page.locator(f'nav a[href="#/{view}"]')
    entry.click()
    expect(entry).to_have_attribute("aria-current", "page")


def press(page, name):
    page.get_by_role("button", name=name).click()


@pytest.mark.slow
def test_a_rule_is_mended_tried_and_deployed_and_its_alert_opens_to_the_evidence(page, client):
    go(page, "rules")
    text = page.get_by_label("Rule", exact=True)
    text.fill(SURGE.replace("WHERE voltage", "WHERE volts"))
    expect(page.get_by_role("alert")).to_contain_text('Line 3, column 7: Reading has no column "volts"')
    expect(page.locator(".editor mark")).to_have_text("volts")
    expect(page.get_by_role("button", name="Deploy")).to_be_disabled()

    text.fill(SURGE)
    sample = "ts,meter,kind,voltage\n2026-01-01 00:00:00,{},volts,260\n2026-01-01 00:00:01,s2,volts,230\n"
    for meter, encoding in (("Süd", "utf-8"), ("Mühle", "cp1252"), ("Łódź", "utf-16")):
        file = {"name": "sample.csv", "mimeType": "text/csv", "buffer": sample.format(meter).encode(encoding)}
        page.get_by_label("Sample of Reading").set_input_files(file)
        press(page, "Run trial")
        expect(page.locator(".trial-results")).to_contain_text(meter)
    expect(page.locator("main")).to_contain_text("1 result from 2 events")
    assert "Surge" not in rule_names(client)

    press(page, "Deploy")
    expect(page.locator("#verdict")).to_contain_text("Deployed")
    go(page, "alerts")
    expect(page.locator("main")).to_contain_text("No alerts yet")
    post(client, event(0, "m1", 230), event(1, "m2", 261.5))
    page.get_by_role("button", name="Surge").click()
    evidence = page.get_by_role("region", name="Evidence").locator(".timeline > li")
    expect(evidence).to_have_count(1)
    expect(evidence).to_contain_text("Reading2026-01-01 00:00:01.000")
    expect(evidence).to_contain_text("meter m2 kind volts voltage 261.5")

    page.get_by_role("link", name="Open the rule").click()
    press(page, "Remove")
    assert "Surge" in rule_names(client)
    press(page, "Remove Surge and its state")
    expect(page.locator("#verdict")).to_contain_text("Removed Surge")
    assert "Surge" not in rule_names(client)


@pytest.mark.slow
def test_a_miss_is_traced_to_its_time_limit(page, client):
    post(client, event(0, "m1"), event(4, "m1", 231), event(12, "m1", 150), event(30, "m2", 230))
    go(page, "why")
    page.get_by_label("Query").select_option("Tampering")
    page.get_by_label("meter").fill("m1")
    press(page, "Trace")
    attempt = page.locator(".findings > li", has_text="1 of 2 events")
    expect(attempt).to_contain_text("Stopped")
    expect(attempt).to_contain_text("WITHIN 10 s ran out at 2026-01-01 00:00:10")
    expect(attempt.locator(".check")).to_contain_text("voltage is 231")


@pytest.mark.slow
def test_a_server_that_keeps_no_input_says_how_to_turn_tracing_on(browser, tmp_path):
    with running(plain_server(tmp_path, why_bytes=0)) as client, opened(browser, client) as page:
        go(page, "why")
        expect(page.locator("main")).to_contain_text("--why-memory 32")
        expect(page.get_by_role("button", name="Trace")).to_have_count(0)


@pytest.mark.slow
def test_one_console_shows_the_nodes_of_a_placement_whose_rules_it_can_only_read(browser, tmp_path):
    with placement_running(tmp_path, dead=["west"]) as (_, client), opened(browser, client) as page:
        go(page, "network")
        expect(page.locator("main")).to_contain_text("cover control, east, hub. No answer from west.")
        expect(page.get_by_role("row", name="hub")).to_contain_text("Live")
        expect(page.get_by_role("row", name="west")).to_contain_text("No answer")
        go(page, "rules")
        page.get_by_role("link", name="Suspected").click()
        expect(page.get_by_label("Rule", exact=True)).to_have_value(re.compile("SEQUENCE"))
        expect(page.get_by_label("Rule", exact=True)).not_to_be_editable()
        expect(page.locator("main button")).to_have_count(0)


@pytest.mark.slow
def test_markup_in_an_event_shows_as_text_in_every_view(page, client):
    unreadable = event(3, MARKUP, MARKUP)
    post(client, event(0, MARKUP), event(1, MARKUP, 150), event(2, "m2", 230), unreadable)
    client.post("/queries", json={"sql": 'CREATE STREAM "<img src=x>" AS SELECT meter FROM Reading'})

    def shows(text):
        expect(page.locator("main")).to_contain_text(text)
        assert page.locator("main img, main script").count() == 0

    shows(MARKUP)
    page.get_by_role("button", name="Tampering").click()
    expect(page.locator(".timeline")).to_contain_text(MARKUP)
    shows(MARKUP)
    for view, text in (("alarms", MARKUP), ("graph", "<img src=x>"), ("rules", "<img src=x>")):
        go(page, view)
        shows(text)
    go(page, "requirements")
    press(page, "Violations and losses")
    shows(json.dumps(MARKUP))
    go(page, "why")
    press(page, "Trace")
    shows(MARKUP)
    assert page.evaluate("window.ran") is None


@pytest.mark.slow
def test_clocks_late_events_and_failures_are_named_and_nothing_claims_that_all_is_well(
    page, client, monkeypatch
):
    main = page.locator("main")
    go(page, "clocks")
    expect(main).to_contain_text("No device has been heard yet")
    make_trouble(client, monkeypatch, MARKUP)
    expect(page.locator("tr", has_text="Behind").first).to_have_text(
        re.compile(f"{re.escape(MARKUP)}Behind[12] h")
    )
    expect(page.locator("tr", has_text="Ahead")).to_have_text(re.compile("fastAhead(9|10) min"))
    expect(page.locator("tr", has_text="Tampering")).to_have_text(
        re.compile(r"Late events100LATENESS \d+ SECONDS")
    )
    expect(page.locator("tr", has_text="Key set aside")).to_contain_text(f"meter {MARKUP}")
    expect(page.locator("tr", has_text="ZeroDivisionError")).to_contain_text("DipStopped")
    expect(page.locator(".connection")).to_have_text("Degraded")
    assert page.locator("main img, main script").count() == 0
    for view, text, untrue in (
        ("overview", f"{MARKUP} is ", "All clear"),
        ("alarms", "Not watched", "All clear"),
        ("requirements", "Late events", "Kept"),
    ):
        go(page, view)
        expect(page.get_by_role("alert")).to_contain_text("Stopped by a failure: Dip")
        expect(main).to_contain_text(text)
        expect(main).not_to_contain_text(untrue)
    go(page, "rules")
    page.get_by_role("link", name="Dip").click()
    expect(page.locator("#verdict")).to_contain_text("Valid, but stopped")
    assert page.evaluate("window.ran") is None


@pytest.mark.slow
def test_without_the_token_nothing_shows_or_changes(browser, tmp_path):
    with running(plain_server(tmp_path), "open-sesame") as client, opened(browser, client) as page:
        post(client, event(0, "m1"), event(1, "m1", 150), event(2, "m2", 230))
        before = rule_names(client)
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("refused")
        assert not any(word in page.content() for word in ("Tampering", "Reading", "app.sql"))
        send = "([path, method, body]) => fetch(path, {method, body}).then((answer) => answer.status)"
        for request in (("queries", "POST", SURGE), ("queries/Dip", "DELETE"), ("console/pulse", "GET")):
            assert page.evaluate(send, request) == 401
        assert rule_names(client) == before

        page.get_by_label("Token").fill("open-sesame")
        press(page, "Unlock")
        expect(page.locator("main")).to_contain_text("Tampering")
        press(page, "Lock")
        expect(page.get_by_label("Token")).to_be_visible()
        assert "Tampering" not in page.content()


@pytest.mark.slow
def test_it_works_by_keyboard_and_keeps_focus_while_alerts_arrive(page, client):
    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("(element) => element === document.activeElement"):
                return
        pytest.fail("Tab does not reach it")

    post(client, event(0, "m1"), event(1, "m1", 150), event(2, "m9", 230))
    tab_to(page.locator('nav a[href="#/alerts"]'))
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Alerts")
    alert = page.get_by_role("button", name="Tampering")
    tab_to(alert)
    post(client, event(3, "m3", 150), event(4, "m9", 230))
    expect(page.get_by_role("button", name="m3")).to_be_visible()
    expect(alert).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".timeline > li")).to_have_count(2)
    page.keyboard.press("Escape")
    expect(page.locator(".timeline")).to_have_count(0)


@pytest.mark.slow
def test_the_page_says_when_the_server_has_gone(browser, tmp_path):
    with ExitStack() as server:
        client = server.enter_context(running(plain_server(tmp_path)))
        with opened(browser, client) as page:
            expect(page.locator(".connection")).to_have_text("Live")
            server.close()
            expect(page.locator(".connection")).to_have_text("Disconnected")
            expect(page.get_by_role("alert")).to_contain_text("What you see is from")


@pytest.mark.slow
def test_every_view_of_the_living_feeder_fits_a_tablet_and_a_proposal_can_be_accepted(browser, tmp_path):
    topology = parse_topology(packaged("living.yaml").replace("fails: 20 s", "fails: 0 s"))
    with (
        running(LivingFeeder(tmp_path, topology), topology=topology) as client,
        opened(browser, client) as page,
    ):
        page.set_viewport_size({"width": 768, "height": 1024})
        texts = (
            "Tampering",
            "Tampering",
            "Undervoltage",
            "limit 500 ms",
            "told apart by",
            "north-camera",
            "Stratum 2",
        )
        for view, text in zip(VIEWS, (*texts, "mill-lane", "Interruption", "Trace"), strict=True):
            go(page, view)
            expect(page.locator("main")).to_contain_text(text)
            assert page.locator("main").evaluate("(main) => main.scrollWidth <= main.clientWidth")

        go(page, "network")
        card = page.locator(".node-card", has_text="north")
        before = card.bounding_box()
        card.hover()
        page.mouse.down()
        page.mouse.move(before["x"] + before["width"] / 2, before["y"] + before["height"] / 2 + 50, steps=2)
        page.mouse.up()
        assert card.bounding_box()["y"] == pytest.approx(before["y"] + 50, abs=2)
        page.keyboard.press("0")
        assert card.bounding_box()["y"] == pytest.approx(before["y"], abs=2)
        card.click()
        expect(page.locator("main")).to_contain_text("alarm by transformer")

        go(page, "sensors")
        expect(page.locator(".proposal")).to_contain_text("accuracy <= 1.5")
        press(page, "Accept")
        expect(page.locator("main")).to_contain_text("Ageing now runs under the proposed policy")
        assert any("accuracy <= 1.5" in rule["sql"] for rule in client.get("/queries").json())


@contextmanager
def deployed(folder, topology=None):
    """Gives a client, and a function that kills a worker."""
    fleet, placer = site(topology, workers=3)
    maker = EngineMaker(fleet, placer)
    server = maker.server(plain_settings(folder), maker)
    with running(server, topology=topology and placer.topology, deployment=maker.deployment) as client:
        yield client, lambda worker: server.ask(lambda: fleet.kill(worker)).result(60)


@pytest.mark.slow
def test_a_cluster_shows_its_replicas_a_hot_key_and_who_stands_in_for_a_lost_worker(browser, tmp_path):
    with deployed(tmp_path) as (client, kill), opened(browser, client) as page:
        post(client, *(event(n, MARKUP if n % 10 else f"m{n}", 230) for n in range(3_000)))
        go(page, "network")
        alarm = page.locator("tr", has_text="alarm by meter")
        expect(alarm).to_contain_text("Dip · 2 replicas")
        expect(alarm.locator(".hot")).to_contain_text(f"Hot key meter = {MARKUP}")
        expect(alarm.locator(".share .meter")).to_have_count(2)
        expect(page.locator("tr", has_text="project")).to_have_count(0)
        kill("worker-3")
        expect(page.locator("th", has_text="worker-3")).to_contain_text("Lost")
        expect(alarm.locator(".share").last).to_have_text("\N{EN DASH}")
        expect(page.locator("main")).to_contain_text("2 workers alive · 1 recovery")


@pytest.mark.slow
def test_a_lost_node_and_the_query_that_it_took_along_show_in_every_view(browser, tmp_path):
    topology = """
        nodes: {hub: {memory: 1500}, mast: {memory: 1500}}
        links: [{a: hub, b: mast, latency: 1 ms}]
        producers: {Reading: hub}
        consumers: {Tampering: hub, Dip: hub}
        demands: {Tampering: {memory: 900}, Dip: {memory: 900}}"""
    with deployed(tmp_path, topology) as (client, kill), opened(browser, client) as page:
        go(page, "network")
        mast = page.locator(".node-card", has_text="mast")
        expect(mast.locator(".work")).to_have_count(1)
        kill("mast")
        expect(mast).to_contain_text("lost")
        expect(mast.locator(".work")).to_have_count(0)
        expect(page.locator(".connection")).to_have_text("Degraded")
        for view in VIEWS:
            go(page, view)
            expect(page.get_by_role("alert")).to_contain_text("Suspended: Dip")
        page.get_by_label("Query").select_option("Dip")
        press(page, "Trace")
        expect(page.locator("main")).to_contain_text("Dip is suspended")
        go(page, "graph")
        expect(page.locator(".stream-card", has_text="Dip")).to_contain_text("Suspended")
        go(page, "alarms")
        expect(page.locator(".panel", has_text="Dip")).to_contain_text("Not watched")
