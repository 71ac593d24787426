// "Why did it not fire?": how far each attempt got, and what ended it.

import { get } from "./api.js";
import { h } from "./dom.js";
import { brief, count, prose, time } from "./format.js";
import {
  CAUSE_COLUMN,
  badge,
  empty,
  field,
  link,
  muted,
  notice,
  panel,
  select,
  table,
  values,
} from "./parts.js";
import { queries, set, store } from "./store.js";
import { timeline, withoutTime } from "./timeline.js";

const SPANS = [
  ["", "All that is kept"],
  ["60", "The last minute"],
  ["900", "The last 15 minutes"],
  ["3600", "The last hour"],
  ["custom", "Between…"],
];
const OUTCOMES = { fired: ["good", "Passed"], stopped: ["bad", "Stopped"], open: ["info", "Still open"] };
const CHECKS = { true: ["good", "true"], false: ["bad", "false"], null: ["warn", "NULL"] };

const view = {
  query: undefined,
  // The columns that the query can be asked by, and recent values of the first.
  keys: null,
  form: { key: {}, span: "", from: "", to: "" },
  busy: false,
  trace: null,
  failure: null,
};

export const why = {
  title: "Why did it not fire?",
  short: "Why not?",
  enter(name) {
    if (name !== undefined && name !== view.query) choose(name);
    // So that the recent keys are fetched again.
    else if (view.keys) view.keys.edition = null;
  },
  refresh: loadKeys,
  render() {
    if (!store.program.traces) {
      const advice = [
        "It was started with ",
        h("code", null, "--why-memory 0"),
        ". Leave that out, or give the MiB of recent input to keep, such as ",
        h("code", null, "--why-memory 32"),
        ".",
      ];
      return panel({ title: "Question" }, empty("why", "This server keeps no input to trace", advice));
    }
    if (!queries().length) {
      return panel(
        { title: "Question" },
        empty("why", "No rules yet", link("rules", undefined, "Write a rule"), " first."),
      );
    }
    return [
      question(),
      view.failure && notice("bad", view.failure),
      view.trace ? answer(view.trace) : invitation(),
    ];
  },
};

const chosen = () => (store.streams.get(view.query)?.kind === "query" ? view.query : queries()[0]?.name);

function choose(query) {
  set(view, { query, keys: null, form: { ...view.form, key: {} }, trace: null, failure: null });
}

async function loadKeys() {
  const [query, { edition }] = [chosen(), store];
  if (!store.program.traces || query === undefined) return;
  if (view.keys?.query === query && view.keys.edition === edition) return;
  const keys = await get(`why/keys?${new URLSearchParams({ query })}`);
  if (query === chosen()) set(view, { keys: { query, edition, ...keys } });
}

async function ask(event) {
  event.preventDefault();
  if (view.busy) return;
  const { key, span, from, to } = view.form;
  const terms = new URLSearchParams({ query: chosen() });
  for (const [column, text] of Object.entries(key))
    if (text.trim()) terms.append("key", `${column}=${text.trim()}`);
  const range =
    span === "custom" ? { from, to } : { from: span && new Date(store.now - 1000 * span).toISOString() };
  for (const [name, moment] of Object.entries(range)) if (moment) terms.set(name, moment);
  set(view, { busy: true, failure: null });
  try {
    const trace = await get(`why?${terms}`);
    if (trace.query === chosen()) set(view, { trace });
  } catch (error) {
    set(view, { trace: null, failure: error.message });
  }
  set(view, { busy: false });
}

function question() {
  const { form } = view;
  const change = (changes) => set(view, { form: { ...view.form, ...changes } });
  const keyField = (column, index) => {
    const oninput = ({ target }) => change({ key: { ...view.form.key, [column]: target.value } });
    return field(
      column,
      h("input", {
        value: form.key[column] ?? "",
        placeholder: "Any",
        list: index === 0 && "recent-keys",
        oninput,
      }),
    );
  };
  const moment = (label, name) =>
    field(
      label,
      h("input", {
        type: "datetime-local",
        step: 1,
        value: form[name],
        oninput: ({ target }) => change({ [name]: target.value }),
      }),
    );
  const pick = (query) => {
    choose(query);
    loadKeys().catch(() => {});
  };
  return h(
    "form.panel.padded",
    { onsubmit: ask },
    h(
      "div.fields",
      null,
      field(
        "Query",
        select(
          queries().map(({ name }) => [name, name]),
          chosen(),
          pick,
        ),
      ),
      view.keys?.key_columns.map(keyField),
      field(
        "Time",
        select(SPANS, form.span, (span) => change({ span })),
      ),
      form.span === "custom" && [moment("From", "from"), moment("To", "to")],
      h(
        "button.primary",
        { type: "submit", "aria-busy": view.busy && "true" },
        view.busy ? "Tracing…" : "Trace",
      ),
    ),
    h(
      "datalist",
      { id: "recent-keys" },
      view.keys?.recent.map((value) => h("option", null, String(value))),
    ),
  );
}

function invitation() {
  return h(
    "div.panel",
    null,
    empty(
      "why",
      "Expected an alert that never came?",
      "Choose the query and the key. The recent events are run through the rule again, to show how far each attempt got and which condition, time limit or loss ended it.",
    ),
  );
}

function answer({ summary, fired, reach, notes, steps, losses }) {
  const looked = reach.from && `Looked at events from ${time(reach.from)} to ${time(reach.to)}.`;
  return [
    notice(
      fired ? "good" : "info",
      h("strong", null, prose(summary)),
      [looked, ...notes].map((note) => note && h("div", null, prose(note))),
    ),
    h(
      "div.split.list-side.trace",
      null,
      panel({ title: "Events through the rule" }, h("ol.funnel", null, steps.map(stage))),
      h(
        "div.stack",
        null,
        steps
          .filter((step) => step.findings.length)
          .reverse()
          .map(findings),
        lost(losses),
      ),
    ),
  ];
}

function stage({ stream, description, entered, passed }) {
  const tone = passed ? "good" : entered ? "bad" : "idle";
  return h(
    "li",
    null,
    h(
      "div.card-head",
      null,
      h("strong", null, stream),
      badge(tone, entered || passed ? `${count(entered)} → ${count(passed)}` : "not reached"),
    ),
    h("code.muted", null, description),
  );
}

function findings(step) {
  return panel(
    { title: step.stream, aside: h("code.chip", { title: step.description }, step.description) },
    h(
      "ol.log.findings",
      null,
      step.findings.map((each, index) => h("li", null, finding(each, index === 0 || each.reached !== null))),
    ),
    step.omitted > 0 && h("p.note", null, `And ${count(step.omitted)} more.`),
  );
}

function finding({ time: at, outcome, text, events, checks }, open) {
  const rows = events.map((event) => ({
    title: [event.role, !event.taken && muted(event.role ? "not taken" : "passed over")],
    time: event.time,
    tone: event.taken ? "good" : "idle",
    detail: values(withoutTime(event.values, event.time)),
  }));
  return h(
    "details",
    { open },
    h("summary", null, h("time.muted", null, time(at)), " ", badge(...OUTCOMES[outcome]), " ", prose(text)),
    rows.length > 0 && timeline(rows),
    checks.map((check) =>
      h(
        "p.check",
        null,
        badge(...CHECKS[check.result]),
        " ",
        h("code", null, check.condition),
        " ",
        muted(
          Object.entries(check.values)
            .map(([name, value]) => `${name} is ${brief(value)}`)
            .join(", "),
        ),
      ),
    ),
  );
}

function lost(losses) {
  const columns = [
    ["Time", (row) => time(row.time)],
    ["Kind", (row) => badge("warn", row.kind)],
    CAUSE_COLUMN,
  ];
  return panel(
    { title: "Losses" },
    losses.length
      ? table(columns, losses)
      : h("p.note", null, "No event in question was rejected, late or shed."),
  );
}
