// The results of the rules as they arrive, each opening to its evidence.

import { h } from "./dom.js";
import { count, time } from "./format.js";
import {
  DEFAULT_PRIORITY,
  allValues,
  badge,
  button,
  contains,
  empty,
  link,
  menu,
  muted,
  notice,
  panel,
  priority,
  search,
  select,
  values,
} from "./parts.js";
import { queries, set, store } from "./store.js";
import { evidenceRows, timeline } from "./timeline.js";

const MOST_SHOWN = 150;
// No query has such a name, since names that start with "$" are reserved.
const PRESSING = "$pressing";
const EVERY = "$every";

// While it is paused or an alert is open, the list keeps still: `held` has its results.
const view = { scope: PRESSING, text: "", open: null, held: null };

/** Newest first. Without a scope, those of all queries that are not routine. */
export function latestAlerts(scope = PRESSING) {
  const wanted = ({ name, priority: level }) =>
    [name, EVERY].includes(scope) || (scope === PRESSING && level <= DEFAULT_PRIORITY);
  return queries()
    .filter(wanted)
    .flatMap(({ name }) => store.results.get(name) ?? [])
    .sort((a, b) => b.at - a.at || b.serial - a.serial);
}

export function alertEntry(alert) {
  const onclick = () => {
    set(view, { open: alert, held: view.held ?? latestAlerts(view.scope) });
    if (!location.hash.startsWith("#/alerts")) location.hash = "#/alerts";
  };
  return h(
    "button.alert-entry",
    { type: "button", key: alert.serial, onclick, "aria-current": alert === view.open && "true" },
    h("time.muted", null, time(alert.at)),
    priority(store.streams.get(alert.query)?.priority ?? DEFAULT_PRIORITY),
    h("strong", null, alert.query),
    values(alert.result),
  );
}

export const alerts = {
  title: "Alerts",
  enter(name) {
    if (name !== undefined) Object.assign(view, { scope: name, open: null, held: null });
  },
  leave: () => Object.assign(view, { scope: PRESSING, open: null, held: null }),
  render: () =>
    h("div.split.fill", { onkeydown: (event) => event.key === "Escape" && resume() }, list(), detail()),
};

function resume() {
  set(view, { open: null, held: null });
}

function list() {
  const live = latestAlerts(view.scope);
  const found = (view.held ?? live).filter(
    (alert) => !view.text || contains(JSON.stringify(alert.result), view.text),
  );
  const newest = Math.max(0, ...(view.held ?? live).map((alert) => alert.serial));
  const waiting = live.filter((alert) => alert.serial > newest).length;
  const scopes = [
    [PRESSING, "All but routine"],
    [EVERY, "All queries"],
    ...queries().map(({ name }) => [name, name]),
  ];
  const aside = [
    select(scopes, view.scope, (scope) => set(view, { scope, held: null, open: null }), {
      "aria-label": "Query",
    }),
    search("Filter by value", view.text, (text) => set(view, { text })),
    view.held
      ? button(waiting ? `Resume (${count(waiting)} new)` : "Resume", resume, { symbol: "play" })
      : button("Pause", () => set(view, { held: live }), { symbol: "pause" }),
  ];
  return panel(
    { title: "Latest", aside },
    found.length
      ? h("div.scroll", null, menu("Alerts", found.slice(0, MOST_SHOWN).map(alertEntry)))
      : view.text
        ? empty("why", "Nothing matches", "None of the latest results holds that text.")
        : noAlerts(),
  );
}

export function noAlerts() {
  return queries().length
    ? empty(
        "alerts",
        "No alerts yet",
        "Results appear here as rules fire. If you expected one, ",
        link("why", undefined, "ask why it did not fire"),
        ".",
      )
    : empty(
        "alerts",
        "No rules yet",
        link("rules", undefined, "Write a rule"),
        ", and its results will appear here.",
      );
}

function detail() {
  const alert = view.open;
  if (!alert) {
    return panel(
      { title: "Evidence", class: "unchosen" },
      empty("info", "Choose an alert", "The events that caused it are shown here, in order of time."),
    );
  }
  const aside = [
    link("rules", alert.query, "Open the rule"),
    button(null, resume, { symbol: "close", "aria-label": "Close" }),
  ];
  return panel(
    {
      title: [alert.query, " ", muted(`no. ${count(alert.number)} · ${time(alert.at, true)}`)],
      aside,
      class: "detail",
    },
    h(
      "div.scroll.padded",
      { tabindex: 0, role: "region", "aria-label": "Evidence" },
      alert.result?.uncertain === true &&
        h("p", null, badge("warn", "Uncertain"), " Events were shed in the time that decides this result."),
      alert.result?.below_quality === true &&
        h("p", null, badge("warn", "Below quality"), " No sensor met the rule's policy at the time."),
      h("h3", null, "Evidence"),
      evidence(alert),
      h("h3", null, "Result"),
      alert.result ? allValues(alert.result) : notice("info", "The result is too large to show."),
    ),
  );
}

function evidence(alert) {
  if (alert.evidence?.length) return timeline(evidenceRows(alert.evidence));
  if (!store.program.evidence)
    return notice(
      "info",
      "This server keeps no evidence. Start it with ",
      h("code", null, "--evidence"),
      ".",
    );
  return notice(
    "info",
    alert.evidence
      ? "No event caused this result; the passing of time did."
      : "The evidence is too large to show.",
  );
}
