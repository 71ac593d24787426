// The devices whose clocks are off, and what each query has lost to lateness or to a failure.

import { h } from "./dom.js";
import { count, duration, listed, plural } from "./format.js";
import { badge, empty, link, muted, notice, panel, table, values } from "./parts.js";
import { figures, queries, store } from "./store.js";
import { hasShed, isStopped, mishap } from "./verdicts.js";

const MOST_QUERIES = 50;
const MOST_NAMED = 3;
const LOSSES = [
  ["Late", "late"],
  ["Shed", "shed"],
  ["To failures", "dropped"],
];
const TIMES = { device: "By device", fleet: "By the fleet" };

const fleets = () => Object.entries(store.summary.clocks);
const faulty = (fleet) => fleet.ahead + fleet.behind;
const having = (key) => queries().filter(({ name }) => figures(name)[key]);
const seconds = (number) => duration(1000 * Math.abs(number));
const names = (found) => listed(found.map(({ name }) => name));

export const clocks = {
  title: "Clocks and losses",
  short: "Clocks",
  badge: () => fleets().reduce((sum, [, fleet]) => sum + faulty(fleet), 0),
  render: () => [
    failures(),
    lateness(),
    fleets().length
      ? fleets().map(fleetPanel)
      : panel({ title: "Devices" }, empty("clocks", "No input stream", "No device sends to this server.")),
  ],
};

/** For every view, since each lacks the results of these. */
export function failureNotices() {
  const [stopped, partial] = [having("failure"), having("failed_keys")];
  const more = link("clocks", undefined, "See why");
  return [
    stopped.length > 0 &&
      notice("bad", h("strong", null, `Stopped by a failure: ${names(stopped)}.`), " ", more),
    partial.length > 0 && notice("warn", `Keys are set aside in ${names(partial)}. `, more),
  ];
}

export function clockNotices() {
  const { read, lost } = store.summary.last_minute;
  const losses = `Rules lost ${plural(lost, "event")} in the last minute, of ${count(read)} read. `;
  const named = ({ device, fault, seconds: by }) => [h("bdi", null, device), ` is ${seconds(by)} ${fault}`];
  const ofFleet = ([name, fleet]) => {
    const worst = furthest(fleet).slice(0, MOST_NAMED);
    const rest = faulty(fleet) - worst.length;
    return notice(
      "info",
      `${name}: `,
      worst.map((fault, index) => [index > 0 && ", ", named(fault)]),
      rest > 0 ? `, and ${count(rest)} more out of step. ` : ". ",
      link("clocks", undefined, "All clocks"),
    );
  };
  return [
    lost > 0 && notice("warn", losses, link("clocks", undefined, "See which")),
    fleets()
      .filter(([, fleet]) => faulty(fleet))
      .slice(0, MOST_NAMED)
      .map(ofFleet),
  ];
}

const furthest = (fleet) => [...fleet.faults].sort((a, b) => b.seconds - a.seconds);

function failures() {
  const rows = queries().flatMap((query) => {
    const own = figures(query.name);
    const keys = own.latest_failed_keys ?? [];
    const unlisted = (own.failed_keys ?? 0) - keys.length;
    const row = (state, cause) => ({ name: query.name, state, cause });
    return [
      isStopped(query) && row(badge("bad", "Stopped"), own.failure),
      ...keys.map(({ key, cause }) =>
        row(badge("bad", "Key set aside"), [h("div", null, values(key)), cause]),
      ),
      unlisted > 0 && row(badge("bad", "Key set aside"), `And ${plural(unlisted, "earlier key")}.`),
      !isStopped(query) && own.last_error && row(badge("warn", "Lost an event"), own.last_error),
    ].filter(Boolean);
  });
  const columns = [
    ["Query", ({ name }) => link("rules", name)],
    ["State", (row) => row.state],
    ["Cause", (row) => row.cause, "wide"],
  ];
  return rows.length > 0 && panel({ title: "Failures" }, ...capped(columns, rows));
}

function lateness() {
  const lost = ({ name }) => LOSSES.reduce((sum, [, key]) => sum + (figures(name)[key] ?? 0), 0);
  const state = (query) => mishap(query) ?? (hasShed(query) ? ["warn", "Has shed"] : ["good", "None lost"]);
  const rows = queries().sort((a, b) => lost(b) - lost(a));
  const columns = [
    ["Query", ({ name }) => link("rules", name)],
    ["Keeps time", ({ name }) => TIMES[figures(name).time] ?? muted("Needs no order")],
    ["Last minute", (query) => badge(...state(query))],
    ...LOSSES.map(([title, key]) => [title, ({ name }) => count(figures(name)[key]), "number"]),
    [
      "Would have kept the late ones",
      ({ name }) => figures(name).advice?.map((clause) => [h("code.chip", null, clause), " "]),
      "wide",
    ],
  ];
  return panel(
    { title: "Lost events by query" },
    rows.length ? capped(columns, rows) : empty("rules", "No query runs", "Add one under Rules."),
    having("advice").length > 0 && h("p.note", null, "Write the clause in the stream's CREATE STREAM."),
  );
}

const capped = (columns, rows) => [
  table(columns, rows.slice(0, MOST_QUERIES)),
  rows.length > MOST_QUERIES && h("p.note", null, `And ${count(rows.length - MOST_QUERIES)} more.`),
];

function fleetPanel([name, fleet]) {
  const off = faulty(fleet);
  const columns = [
    ["Device", ({ device }) => h("bdi", null, device), "wide"],
    ["Against the fleet", ({ fault }) => badge("warn", fault === "ahead" ? "Ahead" : "Behind")],
    ["By", (row) => seconds(row.seconds), "number"],
  ];
  const state = off
    ? badge("warn", `${count(fleet.ahead)} ahead, ${count(fleet.behind)} behind`)
    : fleet.devices > 0 && badge("good", "In step");
  return panel(
    { key: name, title: [name, " ", state] },
    off > 0 && table(columns, furthest(fleet)),
    off > fleet.faults.length &&
      h("p.note", null, `And ${count(off - fleet.faults.length)} that are less far off.`),
    h("p.note", null, about(name, fleet)),
  );
}

function about(name, { device, devices, live, skew_seconds: skew, disorder_seconds: disorder }) {
  if (!devices)
    return figures(name).events
      ? "No device is known. Name the column that tells them apart with PRODUCER."
      : "No device has been heard yet.";
  const facts = [
    `${plural(devices, "device")}, told apart by ${device}`,
    live ? "sending in real time" : "not sending in real time",
    live && Math.abs(skew) >= 1 && `${seconds(skew)} ${skew > 0 ? "ahead of" : "behind"} the server's clock`,
    `measured disorder ${seconds(disorder)}`,
  ];
  return facts.filter(Boolean).join(" · ");
}
