// The sensors that the controller has switched on, what they cost, why it switched, and what it proposes.

import { get, request } from "./api.js";
import { chart, series } from "./chart.js";
import { h } from "./dom.js";
import { count, duration, figure, percent, plural, time } from "./format.js";
import {
  badge,
  button,
  confirmed,
  contains,
  empty,
  link,
  meter,
  muted,
  notice,
  panel,
  priority,
  search,
  table,
  tile,
  unlisted,
  values,
} from "./parts.js";
import { loadProgram, set, store } from "./store.js";

const SPAN_MS = 300_000;
const MOST_SENSORS = 100;
const STATES = {
  on: ["good", "On"],
  starting: ["info", "Starting"],
  unreachable: ["bad", "Unreachable"],
  off: ["idle", "Off"],
};
const METRICS = new Map([
  ["interval", duration],
  ["latency", duration],
  ["completeness", percent],
]);
const view = { quality: null, text: "", outcome: null };

export const sensors = {
  title: "Sensors",
  badge: () => store.summary.policies?.filter((policy) => !policy.met).length,
  enter: () => Object.assign(view, { outcome: null }),
  refresh: watchSensors,
  render() {
    if (!store.summary.policies) {
      const advice = [
        "Start it with ",
        h("code", null, "--sensors"),
        " and ",
        h("code", null, "--commands"),
        ", and end a rule with ",
        h("code", null, "QUALITY accuracy < 2"),
        ". The cheapest that are good enough are then switched on.",
      ];
      const words = store.summary.covers ? ["Name a node with ", h("code", null, "--controller"), "."] : advice;
      return panel({ title: "Sensors" }, empty("sensors", "This server controls no sensors", words));
    }
    return (
      view.quality && [
        view.outcome && notice(...view.outcome),
        tiles(view.quality),
        policies(view.quality.policies),
        h(
          "div.columns",
          null,
          sources(view.quality.sources),
          h("div.stack", null, power(), panel({ title: "Switches, and why" }, switchList(8))),
        ),
      ]
    );
  },
};

export async function watchSensors() {
  if (store.summary.policies) set(view, { quality: await get("console/sensors") });
}

export function switchList(most) {
  const switches = view.quality?.switches.slice(-most).reverse() ?? [];
  if (!switches.length)
    return empty("sensors", "No switches yet", "Each switch is listed here with its reason.");
  const entry = (each) =>
    h(
      "li",
      null,
      h("time.muted", null, time(each.time)),
      h(
        "div",
        null,
        h(
          "strong",
          null,
          each.from === null
            ? `${each.to} on`
            : each.to === null
              ? `${each.from} off`
              : each.from === each.to
                ? `${each.to} reconfigured`
                : `${each.from} → ${each.to}`,
        ),
        muted(" ", [each.stream, each.target].filter(Boolean).join(" · ")),
        h("div", null, each.reason),
      ),
    );
  return h("ol.log", null, switches.map(entry));
}

const milliwatts = (amount) => (amount >= 1000 ? `${figure(amount / 1000)} W` : `${figure(amount)} mW`);
const joules = (amount) => (amount >= 1000 ? `${figure(amount / 1000)} kJ` : `${figure(amount)} J`);

function tiles({ sources: all, policies: stated, power_mw: drawn, energy_joules: used }) {
  const inState = (state) => all.filter((source) => source.state === state).length;
  const met = stated.filter((policy) => policy.met).length;
  const outOf = (part, whole) => [count(part), h("small", null, ` of ${count(whole)}`)];
  return h(
    "div.tiles",
    null,
    tile(
      "Sensors on",
      outOf(inState("on"), all.length),
      `${count(inState("unreachable"))} unreachable`,
      inState("unreachable") > 0 && "warn",
    ),
    tile(
      "Policies met",
      outOf(met, stated.length),
      plural(stated.filter((policy) => policy.proposal).length, "proposal"),
      met < stated.length ? "bad" : "good",
    ),
    tile("Power", milliwatts(drawn), "drawn now"),
    tile("Energy", joules(used), "used since the start"),
  );
}

function policies(rows) {
  const columns = [
    ["Query", (row) => [priority(row.priority), " ", link("rules", row.query)]],
    ["State", (row) => (row.met ? badge("good", "Met") : badge("bad", "Not met"))],
    [
      "Policy",
      (row) => [
        h("code", null, row.policy),
        row.cause && h("div.muted", null, row.cause),
        !row.met && proposal(row),
      ],
      "wide",
    ],
  ];
  return panel(
    { title: "Quality policies" },
    rows.length
      ? table(columns, rows, (row) => row.query)
      : empty(
          "sensors",
          "No rule has a policy",
          "End a rule with ",
          h("code", null, "QUALITY accuracy < 2"),
          ".",
        ),
  );
}

function proposal({ query, proposal: nearest }) {
  const answer = (verb, words) => async () => {
    try {
      await request("POST", `quality/${encodeURIComponent(query)}/${verb}`);
      await loadProgram();
      set(view, { outcome: ["good", words] });
    } catch (error) {
      set(view, { outcome: ["bad", error.message] });
    }
  };
  return h(
    "div.proposal",
    null,
    h(
      "span",
      null,
      nearest
        ? ["The nearest that can be met: ", h("code", null, nearest)]
        : "No weaker policy can be met either.",
    ),
    nearest &&
      button("Accept", answer("accept", `${query} now runs under the proposed policy.`), {
        class: "primary",
      }),
    confirmed(`withdraw ${query}`, "Withdraw", `Remove ${query}`, answer("withdraw", `${query} is removed.`)),
  );
}

function sources(all) {
  const order = Object.keys(STATES);
  const found = all.filter((source) =>
    contains(`${source.name} ${source.stream} ${source.targets.join(" ")}`, view.text),
  );
  const shown =
    found.length > MOST_SENSORS
      ? found.sort((a, b) => order.indexOf(a.state) - order.indexOf(b.state)).slice(0, MOST_SENSORS)
      : found;
  const columns = [
    [
      "Sensor",
      (row) => [
        h("strong", null, row.name),
        h("div.muted", null, [row.stream, row.configuration].filter(Boolean).join(" · ")),
      ],
    ],
    [
      "State",
      (row) =>
        row.degraded && row.state !== "unreachable"
          ? badge("warn", "Degraded")
          : badge(...(STATES[row.state] ?? ["idle", row.state])),
    ],
    [
      "Measured",
      (row) =>
        values(
          Object.fromEntries(
            Object.entries(row.measured).map(([name, amount]) => [
              name,
              (METRICS.get(name) ?? figure)(amount),
            ]),
          ),
        ),
      "wide measured",
    ],
    [
      "Battery",
      (row) =>
        row.battery === null ? muted("–") : [meter(row.battery / 100), ` ${Math.round(row.battery)}%`],
      "number",
    ],
    ["Power", (row) => milliwatts(row.power_mw), "number"],
    ["Energy", (row) => joules(row.energy_joules), "number"],
  ];
  return panel(
    { title: "Sensors", aside: search("Find a sensor", view.text, (text) => set(view, { text })) },
    shown.length
      ? table(columns, shown, (row) => row.name)
      : empty("sensors", "No sensors", view.text ? "None has that name." : "None has advertised itself yet."),
    unlisted(found, MOST_SENSORS),
  );
}

function power() {
  const points = series(({ totals }) => totals.power, SPAN_MS);
  return panel(
    { title: "Power" },
    h("div.charts", null, chart(points, { label: "All sensors together", spell: milliwatts })),
  );
}
