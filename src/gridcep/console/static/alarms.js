// The alarms that are raised now.

import { h } from "./dom.js";
import { age, count, listed, plural, time } from "./format.js";
import { badge, empty, link, panel, table, values } from "./parts.js";
import { figures, store } from "./store.js";

export const raisedCount = () => store.summary.alarms.reduce((sum, group) => sum + group.raised, 0);

export const alarms = {
  title: "Alarms",
  badge: raisedCount,
  render: () =>
    store.summary.alarms.length
      ? store.summary.alarms.map(group)
      : panel({ title: "Raised now" }, noAlarms()),
};

/** The latest of all queries. */
export function alarmTable(most) {
  const rows = store.summary.alarms.flatMap(rowsOf).sort((a, b) => b.at - a.at);
  if (!rows.length) return noAlarms();
  const columns = [
    ["Alarm", (row) => link("alerts", row.query)],
    ["Where", where, "wide"],
    ["For", lasted, "number"],
  ];
  return table(columns, rows.slice(0, most), keyOf);
}

const rowsOf = ({ query, latest }) =>
  latest.map(({ key, time: micros }) => ({ query, key, at: micros / 1000 }));
const keyOf = (row) => JSON.stringify([row.query, row.key]);
const where = (row) => (Object.keys(row.key).length ? values(row.key) : "The whole stream");
const lasted = (row) => age(store.summary.at - row.at);

function group(entry) {
  const aside = [
    link("alerts", entry.query, "History and evidence"),
    link("rules", entry.query, "Open the rule"),
  ];
  if (!entry.watched) {
    const title = [entry.query, " ", badge("idle", "Not watched")];
    const note = "The rule does not run here now, so a key may be in alarm unseen.";
    return panel({ key: entry.query, title, aside }, h("p.note", null, note));
  }
  const raised = `${entry.exact ? "" : "At most "}${count(entry.raised)} raised`;
  const unseen = figures(entry.query).failed_keys;
  const quiet = unseen ? badge("idle", "None seen") : badge("good", "All clear");
  const state = entry.raised ? badge("warn", raised) : quiet;
  const columns = [
    ["Where", where, "wide"],
    ["Raised at", (row) => time(row.at), "number"],
    ["For", lasted, "number"],
  ];
  return panel(
    { key: entry.query, title: [entry.query, " ", state], aside },
    entry.raised
      ? table(
          columns,
          rowsOf(entry).sort((a, b) => b.at - a.at),
          keyOf,
        )
      : !unseen && h("p.note", null, "No key is in alarm."),
    unseen > 0 && h("p.note", null, `Not watched: ${plural(unseen, "key")} set aside.`),
    entry.raised > entry.latest.length &&
      h("p.note", null, `And ${plural(entry.raised - entry.latest.length, "older one")}.`),
    entry.raised > 0 && !entry.exact && h("p.note", null, "The rule's WHERE may leave some of these out."),
  );
}

function noAlarms() {
  const unwatched = store.summary.alarms
    .filter(({ query, watched }) => !watched || figures(query).failed_keys)
    .map(({ query }) => query);
  if (unwatched.length) return empty("idle", "None seen", `Not watched here now: ${listed(unwatched)}.`);
  return store.summary.alarms.length
    ? empty("good", "All clear", "No alarm is raised.")
    : empty(
        "alarms",
        "No rule has an alarm",
        "A rule that reads ",
        h("code", null, "FROM ALARM (…) RAISE WHEN …"),
        " lists its raised keys here until they clear.",
      );
}
