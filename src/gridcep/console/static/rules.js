// The running statements, and an editor that checks, tries, deploys and removes them.

import { request } from "./api.js";
import { h } from "./dom.js";
import { editor, goTo } from "./editor.js";
import { count, plural } from "./format.js";
import {
  button,
  confirmed,
  contains,
  href,
  link,
  menu,
  muted,
  notice,
  panel,
  search,
  unlisted,
} from "./parts.js";
import { changed, figures, loadProgram, set, store } from "./store.js";
import { trialPanel } from "./trial.js";
import { isStopped, isSuspended } from "./verdicts.js";

const TYPING_MS = 350;
const MOST_LISTED = 300;

const view = {
  // The statement that is open; undefined for a new one.
  name: undefined,
  // By name, the text that was typed and is not deployed.
  drafts: new Map(),
  // The server's answer for one text, with that `sql`, and the inputs of the last one without a fault.
  check: null,
  inputs: [],
  checking: false,
  typedAt: 0,
  busy: false,
  // What became of the last deploy or removal: a tone and words.
  outcome: null,
  text: "",
};

export const rules = {
  title: "Rules",
  enter(name) {
    if (name !== view.name) Object.assign(view, { name, check: null, inputs: [], outcome: null });
  },
  refresh: check,
  render() {
    if (isFixed())
      return h("div.split.list-side.fill", null, list(), h("div.stack.scroll", null, fixedRule()));
    const fresh = view.check?.sql === draft() ? view.check : null;
    const fault = fresh && faultOf(fresh);
    return h(
      "div.split.list-side.fill",
      null,
      list(),
      h(
        "div.stack.scroll",
        null,
        panel(
          { title: view.name ?? "New rule", aside: actions(fresh !== null && !fault) },
          editor(draft(), fault, type),
          h("div.verdict", { id: "verdict" }, view.outcome ? notice(...view.outcome) : verdict(fresh, fault)),
        ),
        trialPanel(draft(), view.inputs, fresh !== null && !fresh.fault),
      ),
    );
  },
};

const running = () => store.program.statements.find(({ name }) => name === view.name);
const draft = () => view.drafts.get(view.name) ?? running()?.sql ?? example();
const isChanged = () => draft() !== running()?.sql;
const spelt = (name) => (/^[A-Za-z_]\w*$/.test(name) ? name : `"${name.replaceAll('"', '""')}"`);

/** An edit here would reach only one node. */
const isFixed = () => Boolean(store.summary.covers);

function fixedRule() {
  const { name, sql } = running() ?? store.program.statements.at(-1);
  const why =
    "Every node of a placement must be given the same rules. Edit the file on each, and send it SIGHUP.";
  return panel({ title: name }, editor(sql), h("div.verdict", { id: "verdict" }, notice("info", why)));
}

function example() {
  const input = store.program.streams.find((stream) => stream.kind === "input");
  if (!input) return "CREATE STREAM Reading (ts TIMESTAMP, meter TEXT, voltage DOUBLE) TIME ts";
  const number = Object.keys(input.columns).find((name) =>
    ["DOUBLE", "BIGINT"].includes(input.columns[name]),
  );
  const where = number ? `\nWHERE ${spelt(number)} < 0` : "";
  return `CREATE STREAM ${spelt(view.name ?? "MyAlert")} AS\nSELECT *\nFROM ${spelt(input.name)}${where}\nQOS latency <= 1000 ms`;
}

function type(sql) {
  view.drafts.set(view.name, sql);
  set(view, { outcome: null, typedAt: performance.now() });
  setTimeout(() => check().catch(() => {}), TYPING_MS + 10);
}

/** One request at a time, and none while the user types. */
async function check() {
  const [sql, { edition }] = [draft(), store];
  const known = view.check?.sql === sql && view.check.edition === edition;
  if (isFixed() || known || view.checking || performance.now() - view.typedAt < TYPING_MS) return;
  view.checking = true;
  try {
    const answer = await request("POST", "console/check", { sql }).catch((error) => {
      if (error.status !== 413) throw error;
      return { fault: { message: error.message } };
    });
    if (sql === draft())
      set(view, { check: { sql, edition, ...answer }, inputs: answer.inputs ?? view.inputs });
  } finally {
    view.checking = false;
  }
}

function faultOf({ fault, statements }) {
  const taken = !running() && statements?.find((statement) => statement.exists);
  return taken
    ? { message: `"${taken.name}" exists already. Open it from the list, or use another name.` }
    : fault;
}

function verdict(fresh, fault) {
  if (!fresh) return notice("idle", "Checking…");
  if (fault) {
    const place = fault.line > 0 && [
      button(`Line ${fault.line}, column ${fault.column}`, () => goTo(fault), { class: "as-link" }),
      ": ",
    ];
    return notice("bad", place, fault.message);
  }
  if (isSuspended(view) && !isChanged()) return notice("warn", "Valid, but suspended for lack of room.");
  const { failure, failed_keys: failedKeys } = figures(view.name);
  if (failure && !isChanged()) return notice("bad", `Valid, but stopped. ${failure}`);
  if (failedKeys && !isChanged())
    return notice("warn", `Running, with ${plural(failedKeys, "key")} set aside.`);
  const replaced = fresh.statements.filter((statement) => statement.exists).map(({ name }) => name);
  const effect = !isChanged()
    ? "Running."
    : replaced.length
      ? `Valid. Deploying replaces ${replaced.join(", ")}, and what has changed starts afresh.`
      : "Valid, and ready to deploy.";
  const shape = (query) =>
    h(
      "div.muted",
      null,
      `${query.name} (${Object.keys(query.columns).join(", ")}) in stratum ${query.stratum}`,
    );
  return [
    notice("good", effect, fresh.queries.map(shape)),
    fresh.warnings.map((warning) => notice("warn", warning)),
  ];
}

function actions(valid) {
  const isQuery = store.streams.get(view.name)?.kind === "query";
  const discard = () => {
    view.drafts.delete(view.name);
    changed();
  };
  return [
    isQuery && [link("alerts", view.name, "Results"), link("why", view.name, "Why not?")],
    running() && isChanged() && button("Discard changes", discard),
    running() && confirmed(`remove ${view.name}`, "Remove", `Remove ${view.name} and its state`, remove),
    button("Deploy", deploy, { class: "primary", disabled: view.busy || !valid || !isChanged() }),
  ];
}

function deploy() {
  const names = view.check.statements.map(({ name }) => name);
  const name = names.includes(view.name) ? view.name : names.at(-1);
  const [method, path] = running() ? ["PUT", `queries/${encodeURIComponent(name)}`] : ["POST", "queries"];
  return apply(() => request(method, path, { sql: draft() }), name, "Deployed.");
}

function remove() {
  return apply(
    () => request("DELETE", `queries/${encodeURIComponent(view.name)}`),
    undefined,
    `Removed ${view.name}.`,
  );
}

async function apply(send, next, words) {
  const { name } = view;
  set(view, { busy: true });
  try {
    const { reset } = await send();
    await loadProgram();
    view.drafts.delete(name);
    set(view, {
      name: next,
      outcome: ["good", words, reset.length > 0 && ` Started afresh: ${reset.join(", ")}.`],
    });
    location.hash = href("rules", next);
  } catch (error) {
    set(view, { outcome: ["bad", error.message] });
  }
  set(view, { busy: false });
}

function list() {
  const found = store.program.statements.filter(({ name }) => contains(name, view.text));
  const entry = ({ name, sql, edited }) => {
    const kind = store.streams.get(name)?.kind ?? "statement";
    const state =
      view.drafts.has(name) && view.drafts.get(name) !== sql ? " · draft" : edited ? " · edited live" : "";
    return h(
      "a.rule-entry",
      { key: name, href: href("rules", name), "aria-current": name === view.name && "true" },
      h("strong.clipped", null, name),
      muted(kind + (isSuspended({ name }) ? " · suspended" : isStopped({ name }) ? " · stopped" : state)),
      store.streams.has(name) && h("span.muted.number", null, count(figures(name).events)),
    );
  };
  const add = button("New rule", () => (location.hash = href("rules")), { symbol: "add" });
  return panel(
    { title: "Running", aside: !isFixed() && add },
    h(
      "div.filter",
      null,
      search("Find a rule", view.text, (text) => set(view, { text })),
    ),
    h(
      "div.scroll",
      null,
      menu("Statements", found.slice(0, MOST_LISTED).map(entry)),
      unlisted(found, MOST_LISTED),
    ),
  );
}
