// The whole server at a glance.

import { alarmTable, raisedCount } from "./alarms.js";
import { alertEntry, latestAlerts, noAlerts } from "./alerts.js";
import { chart, highest, ofStream, series, sparkline } from "./chart.js";
import { clockNotices } from "./clocks.js";
import { h } from "./dom.js";
import { count, duration, figure, listed, percent, plural, rate, tenths } from "./format.js";
import { badge, empty, link, menu, muted, notice, panel, priority, table, tile } from "./parts.js";
import { switchList, watchSensors } from "./sensors.js";
import { figures, queries, store } from "./store.js";
import { RECENT_MS, demanding, mostTelling, troubled, verdict } from "./verdicts.js";
import { hotKey } from "./workers.js";

const SPAN_MS = 120_000;
const MOST_ALERTS = 9;
const MOST_ROWS = 7;
const MOST_HOT_KEYS = 3;

export const overview = {
  title: "Overview",
  refresh: watchSensors,
  render: () => [
    troubles(),
    tiles(),
    h("div.columns", null, requirementsPanel(), load()),
    h(
      "div.columns",
      null,
      latest(),
      h(
        "div.stack",
        null,
        panel({ title: "Raised alarms", aside: link("alarms", undefined, "All alarms") }, alarmTable(4)),
        store.summary.policies &&
          panel(
            { title: "Sensor switches", aside: link("sensors", undefined, "All sensors") },
            switchList(2),
          ),
      ),
    ),
  ],
};

const total = (key) => series(({ totals }) => totals[key], SPAN_MS);
const sum = (streams, key) => streams.reduce((all, { name }) => all + (figures(name)[key] ?? 0), 0);

/** Of the last few samples, since one second says little about a rare event. */
function lately(key) {
  const recent = store.samples.slice(-3).filter(({ at }) => at > store.summary.at - 4000);
  return recent.reduce((all, { totals }) => all + totals[key], 0) / (recent.length || 1);
}

function troubles() {
  const { inputs, outputs, lost_nodes: lost } = store.summary;
  return [
    inputs
      .filter((input) => !input.connected)
      .map((input) => notice("warn", `${input.stream} is not connected to ${input.address}.`)),
    outputs
      .filter((output) => output.failure)
      .map((output) => notice("warn", `${output.stream} cannot reach ${output.address}: ${output.failure}`)),
    clockNotices(),
    lost.length > 0 &&
      notice(
        "warn",
        `Lost: ${listed(lost)}. `,
        link("network", undefined, "See where the operators run now"),
      ),
    Object.entries(store.summary.streams)
      .filter(([, { hot }]) => hot)
      .slice(0, MOST_HOT_KEYS)
      .map(([name, { hot }]) => notice("info", `${name} has a hot key. ${hotKey(hot)}`)),
  ];
}

function tiles() {
  const inputs = store.program.streams.filter((stream) => stream.kind === "input");
  const amount = (number, unit) => [number, h("small", null, unit)];
  const arrived = sum(inputs, "events") + store.summary.received;
  const required = demanding().length;
  const failing = troubled();
  const raised = raisedCount();
  const losses = `${figure(sum(inputs, "late"))} late · ${figure(sum(inputs, "rejected"))} rejected`;
  return h(
    "div.tiles",
    null,
    tile("Events in", amount(tenths(lately("events")), "/s"), `${count(arrived)} in all`),
    tile(
      "Results",
      amount(tenths(lately("results")), "/s"),
      `${count(sum(queries(), "events"))} from ${plural(queries().length, "query", "queries")}`,
    ),
    tile(
      "Within limits",
      required ? amount(count(required - failing), ` of ${count(required)}`) : "–",
      required ? "queries, last minute" : "no limits stated",
      failing ? "bad" : required > 0 && "good",
    ),
    tile(
      "Raised alarms",
      count(raised),
      `${plural(store.summary.alarms.length, "alarm rule")}`,
      raised > 0 && "warn",
    ),
    tile("Shed", figure(store.summary.shed), losses, lately("shed") > 0 && "warn"),
  );
}

function requirementsPanel() {
  const rows = demanding();
  const columns = [
    ["Query", (query) => [priority(query.priority), " ", link("requirements", query.name)]],
    ["Peak against limit", againstLimit, "number"],
    ["Last minute", trend, "wide"],
    ["State", (query) => badge(...verdict(query))],
  ];
  return panel(
    { title: "Requirements", aside: link("requirements", undefined, "All requirements") },
    rows.length
      ? table(columns, mostTelling(rows, MOST_ROWS), ({ name }) => name)
      : empty(
          "requirements",
          "No rule states a requirement",
          "End a rule with ",
          h("code", null, "QOS latency <= 500 ms"),
          " to have it watched.",
        ),
  );
}

/** Memory, where that is what limits a query; else latency. */
function watched({ name, qos }) {
  const byMemory = qos.memory_events !== undefined && (qos.shed || qos.latency_ms === undefined);
  const points = series(ofStream(name, byMemory ? "memory" : "latency"), RECENT_MS);
  return byMemory
    ? { points, bound: qos.memory_events, spell: count, unit: " events" }
    : { points, bound: qos.latency_ms, spell: duration, unit: "", dots: true };
}

function againstLimit(query) {
  const { points, bound, spell, unit } = watched(query);
  const peak = highest(points);
  if (bound === undefined) return muted(query.quality[0] ? "quality policy" : "no limit");
  return [peak === null ? "–" : spell(peak), muted(` / ${spell(bound)}${unit}`)];
}

function trend(query) {
  const { points, bound, dots } = watched(query);
  return bound !== undefined && sparkline(points, { bound, dots });
}

function load() {
  return panel(
    { title: "Load" },
    h(
      "div.charts.stacked",
      null,
      chart(total("events"), { label: "Events in", spell: rate }),
      chart(total("busy"), { label: "Engine busy", spell: percent, top: 1 }),
      chart(total("shed"), { label: "Shed", spell: rate, tone: "warn" }),
    ),
    store.summary.modelled && h("p.note", null, store.summary.modelled),
  );
}

function latest() {
  const found = latestAlerts().slice(0, MOST_ALERTS);
  return panel(
    { title: "Latest alerts", aside: link("alerts", undefined, "All alerts") },
    found.length ? menu("Latest alerts", found.map(alertEntry)) : noAlerts(),
  );
}
