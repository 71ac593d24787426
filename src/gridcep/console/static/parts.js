// The pieces that all views are made of. A tone is "good", "warn", "bad", "info" or "idle".

import { h } from "./dom.js";
import { brief, count, value } from "./format.js";
import { icon } from "./icons.js";
import { set } from "./store.js";

export const DEFAULT_PRIORITY = 5;
const pending = { id: null };

export const href = (view, name) => `#/${view}${name === undefined ? "" : `/${encodeURIComponent(name)}`}`;
export const link = (view, name, text = name) => h("a", { href: href(view, name) }, text);
export const muted = (...content) => h("span.muted", null, content);

/** Each tone has a shape of its own, so colour is never the only signal. */
export const badge = (tone, text) => h("span.badge", { class: tone }, icon(tone), text);

export function notice(tone, ...content) {
  return h(
    "div.notice",
    { class: tone, role: tone === "bad" ? "alert" : "status" },
    icon(tone),
    h("div", null, content),
  );
}

export function priority(level) {
  const word = level < DEFAULT_PRIORITY ? "urgent" : level > DEFAULT_PRIORITY ? "routine" : "normal";
  return h("span.priority", { class: word, title: `Priority ${level}: ${word}` }, `P${level}`);
}

export function panel({ title, aside, key, class: more }, ...content) {
  const head = h("header", null, h("h2", null, title), h("div.aside", null, aside));
  return h("section.panel", { key, class: more }, head, content);
}

export function empty(symbol, title, ...advice) {
  return h("div.empty", null, icon(symbol), h("strong", null, title), h("p", null, advice));
}

export function button(text, onclick, { symbol, ...props } = {}) {
  return h("button", { type: "button", onclick, ...props }, symbol && icon(symbol), text);
}

/** A button that must be pressed twice. `id` tells it from the others. */
export function confirmed(id, text, question, act) {
  const asked = pending.id === id;
  const onclick = () => {
    set(pending, { id: asked ? null : id });
    if (asked) act();
  };
  const onblur = () => asked && set(pending, { id: null });
  return button(asked ? `${question}?` : text, onclick, { class: asked && "danger", onblur });
}

export const field = (label, control) => h("label.field", null, h("span", null, label), control);

/** `options` are pairs of value and text. */
export function select(options, chosen, choose, props) {
  const onchange = (event) => choose(event.target.value);
  return h(
    "select",
    { value: chosen, onchange, ...props },
    options.map(([key, text]) => h("option", { key, value: key }, text)),
  );
}

export function segments(label, options, chosen, choose) {
  const segment = ([key, text]) =>
    button(text, () => choose(key), { "aria-pressed": String(key === chosen) });
  return h("div.segments", { role: "group", "aria-label": label }, options.map(segment));
}

export function search(label, text, change) {
  const oninput = (event) => change(event.target.value);
  return h("input", { type: "search", placeholder: label, "aria-label": label, value: text, oninput });
}

export const contains = (text, wanted) => text.toLowerCase().includes(wanted.trim().toLowerCase());

/** A column is its title, the cell of a row, and optionally a class such as "number". */
export function table(columns, rows, key = () => undefined) {
  const head = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const line = (row) =>
    h(
      "tr",
      { key: key(row) },
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row))),
    );
  return h(
    "div.scroll",
    null,
    h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, rows.map(line))),
  );
}

/** The column of a table of events that were rejected, late or shed. */
export const CAUSE_COLUMN = [
  "Cause and event",
  (row) => [
    h("div", null, muted(`${row.stream}: `), row.cause),
    h("code.clipped", { title: row.text }, row.text),
  ],
  "wide",
];

/** Stands below a list that has a search, and shows only so many. */
export const unlisted = (found, most) =>
  found.length > most && h("p.note", null, `And ${count(found.length - most)} more; search for them.`);

/** A list whose entries are links or buttons. The arrow keys move among them. */
export function menu(label, entries) {
  const onkeydown = (event) => {
    const item = event.target.closest("li");
    const other = { ArrowDown: item?.nextElementSibling, ArrowUp: item?.previousElementSibling }[event.key];
    if (!other) return;
    event.preventDefault();
    other.firstElementChild.focus();
  };
  const items = entries.map((entry) => h("li", { key: entry.key }, entry));
  return h("ul.menu", { "aria-label": label, onkeydown }, items);
}

export function facts(pairs) {
  return h(
    "dl.facts",
    null,
    pairs.filter(Boolean).map(([name, content]) => [h("dt", null, name), h("dd", null, content)]),
  );
}

export const allValues = (event) =>
  facts(Object.entries(event).map(([name, content]) => [name, h("code", null, value(content))]));

/** An event on one line. */
export function values(event) {
  if (event === null) return muted("Too large to show");
  const shown = Object.entries(event).filter(
    ([name, content]) => content !== null && !isQuietFlag(name, content),
  );
  return h(
    "span.values",
    null,
    shown.map(([name, content]) => [h("span", null, muted(name), " ", h("bdi", null, brief(content))), " "]),
  );
}

export function meter(share, tone = "info") {
  const width = `${Math.min(100, Math.max(0, 100 * share))}%`;
  return h("span.meter", { class: tone, "aria-hidden": "true" }, h("span", { style: { width } }));
}

export function tile(label, amount, note, tone) {
  const head = h("div.tile-label", null, label, tone && h("span", { class: tone }, icon(tone)));
  return h("div.tile", null, head, h("div.tile-amount", null, amount), h("div.muted", null, note));
}

function isQuietFlag(name, content) {
  return content === false && (name === "uncertain" || name === "below_quality");
}
