// Each requirement against its measured value, and every event that was not processed in full.

import { get } from "./api.js";
import { chart, ofStream, series } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, figure, plural, rate, time } from "./format.js";
import { CAUSE_COLUMN, badge, empty, link, panel, priority, segments, table } from "./parts.js";
import { figures, set, store } from "./store.js";
import { demanding, mostTelling, policyOf, troubled, verdict } from "./verdicts.js";

const SPANS = [
  [60_000, "1 min"],
  [300_000, "5 min"],
  [900_000, "15 min"],
];
const TABS = [
  ["queries", "By query"],
  ["losses", "Violations and losses"],
];
const MOST_QUERIES = 20;
const MOST_ROWS = 12;
const view = { tab: "queries", span: 300_000, first: undefined, setAside: [], setAsideCount: null };

export const requirements = {
  title: "Requirements",
  badge: troubled,
  enter: (first) => Object.assign(view, { first }, first && { tab: "queries" }),
  tools: () => [
    segments("Subject", TABS, view.tab, (tab) => set(view, { tab })),
    segments("Span of time", SPANS, view.span, (span) => set(view, { span })),
  ],
  refresh,
  render: () => (view.tab === "queries" ? queryPanels() : [losses(), violations(), setAside()]),
};

const setAsideCount = () =>
  Object.values(store.summary.streams).reduce(
    (sum, each) => sum + (each.late ?? 0) + (each.rejected ?? 0),
    0,
  );

async function refresh() {
  const total = setAsideCount();
  if (total === view.setAsideCount) return;
  const kinds = await Promise.all(
    ["rejected", "late"].map((kind) => get(`rejects?kind=${kind}&limit=${MOST_ROWS}`)),
  );
  const rows = kinds.flat().sort((a, b) => Date.parse(b.received) - Date.parse(a.received));
  set(view, { setAside: rows.slice(0, MOST_ROWS), setAsideCount: total });
}

function queryPanels() {
  const all = demanding();
  if (!all.length) {
    const advice = [
      "End a rule with ",
      h("code", null, "QOS latency <= 500 ms"),
      ", and its measured latency is drawn here against that limit.",
    ];
    return panel({ title: "Queries" }, empty("requirements", "No rule states a requirement", advice));
  }
  const asked = all.filter(({ name }) => name === view.first);
  return [
    [...new Set([...asked, ...mostTelling(all, MOST_QUERIES)])].map(queryPanel),
    all.length > MOST_QUERIES &&
      h(
        "p.note",
        null,
        `And ${plural(all.length - MOST_QUERIES, "more query", "more queries")}. Those in violation are shown before others.`,
      ),
  ];
}

function queryPanel(query) {
  const { name, qos } = query;
  const measured = (key) => series(ofStream(name, key), view.span);
  const { latency_ms: latency, events, overdue, shed, late, dropped } = figures(name);
  const policy = policyOf(name);
  const totals = [
    plural(events, "result"),
    events > 0 && latency && `median ${duration(latency.p50)}`,
    events > 0 && latency && `p99 ${duration(latency.p99)}`,
    qos.latency_ms !== undefined && `${count(overdue)} over the limit`,
    qos.shed && `${count(shed)} shed`,
    late && `${count(late)} late`,
    dropped && `${count(dropped)} lost to failures`,
    qos.bandwidth_bps !== undefined && "bandwidth is checked by placement, and not measured",
  ];
  const title = [priority(query.priority), link("rules", name), badge(...verdict(query, view.span))];
  return panel(
    { key: name, title, aside: query.requirements.map((text) => h("code.chip", { title: text }, text)) },
    h(
      "div.charts",
      null,
      chart(measured("latency"), {
        label: "Worst latency",
        spell: duration,
        bound: qos.latency_ms,
        dots: true,
      }),
      chart(measured("memory"), { label: "Events in memory", spell: figure, bound: qos.memory_events }),
      qos.shed
        ? chart(measured("shed"), { label: "Shed", spell: rate, tone: "warn" })
        : chart(measured("events"), { label: "Results", spell: rate }),
    ),
    h(
      "p.note",
      null,
      `Since the start: ${totals.filter(Boolean).join(" · ")}`,
      policy && [
        " · ",
        link("sensors", undefined, policy.met ? "quality policy met" : "quality policy not met"),
      ],
    ),
  );
}

function losses() {
  const total = (key, label) =>
    chart(
      series(({ totals }) => totals[key], view.span),
      { label, spell: rate, tone: "warn" },
    );
  const inputs = store.program.streams.filter((stream) => stream.kind === "input");
  const counted = (title, key) => [title, ({ name }) => count(figures(name)[key]), "number"];
  const columns = [
    ["Input", ({ name }) => name, "wide"],
    counted("Accepted", "events"),
    counted("Late", "late"),
    counted("Rejected", "rejected"),
    counted("Duplicates", "duplicate"),
  ];
  return panel(
    { title: "Shed, late and rejected events" },
    h("div.charts", null, total("shed", "Shed"), total("late", "Late"), total("rejected", "Rejected")),
    inputs.length > 0 && table(columns, inputs, ({ name }) => name),
  );
}

function violations() {
  const rows = store.summary.violations.slice(-MOST_ROWS).reverse();
  const columns = [
    ["Time", (row) => time(row.time / 1000)],
    ["Query", (row) => link("requirements", row.query), "wide"],
    ["Latency", (row) => duration(row.measured), "number"],
    ["Limit", (row) => duration(row.bound), "number"],
  ];
  return panel(
    { title: "Latest violations" },
    rows.length
      ? table(columns, rows)
      : empty("good", "No violations", "No result has come later than its limit."),
  );
}

function setAside() {
  const columns = [
    ["Time", (row) => time(row.received)],
    ["Kind", (row) => (row.kind === "late" ? badge("idle", "Late") : badge("warn", "Rejected"))],
    CAUSE_COLUMN,
  ];
  return panel(
    { title: "Latest events set aside" },
    view.setAside.length
      ? table(columns, view.setAside)
      : setAsideCount()
        ? empty("idle", "None to show", "Events were set aside, but this run of the server has none of them.")
        : empty("good", "Nothing set aside", "No event was late or unreadable."),
  );
}
