// A plain text area over a coloured copy of its text, in which a fault is underlined.

import { h } from "./dom.js";

const KEYWORDS = new Set(
  `AFTER ALARM ALL AND ANY AS AT BETWEEN BY CASE CLEAR CONSUME CONTEXT CREATE DEFINE DISTINCT DURING ELSE END EVERY
  EXPECTING FOR FROM GROUP HAS HAVING IN INTERVAL IS JOIN KEY LATENESS LEAST LEFT LIKE LIMIT MATCH MATCH_RECOGNIZE
  MEASURES NOT NULL OF ON OPENED OR ORDER OVERLOAD PARTITION PATTERN PER PICK PRIORITY QOS QUALITY RAISE SELECT SEQUENCE
  SHED SILENCE SKIP STREAM TABLE THEN THROTTLE TIME UNION UNTIL USING WHEN WHERE WITH WITHIN`.split(/\s+/),
);
const PIECE =
  /(?<comment>--.*|\/\*[^]*?(?:\*\/|$))|(?<text>'[^']*'?)|(?<number>\b\d+(?:\.\d+)?\b)|(?<word>\w+)/g;
const MOST_COLOURED = 20_000;

/** A fault's `line` and `column` count from 1. Without `change`, the text can only be read. */
export function editor(sql, fault, change) {
  const lines = sql.split("\n");
  const props = {
    value: sql,
    readonly: !change,
    oninput: (event) => change(event.target.value),
    "aria-label": "Rule",
    "aria-describedby": "verdict",
    "aria-invalid": fault && "true",
    spellcheck: "false",
    autocapitalize: "off",
    wrap: "off",
  };
  return h(
    "div.editor",
    null,
    h(
      "div.gutter",
      { "aria-hidden": "true" },
      lines.map((_, index) => h("div", { class: index + 1 === fault?.line && "faulty" }, index + 1)),
    ),
    h(
      "div.sheet",
      null,
      h("pre", { "aria-hidden": "true" }, coloured(sql), "\n"),
      fault?.line <= lines.length && underline(lines, fault),
      h("textarea", props),
    ),
  );
}

/** Puts the caret at a fault. */
export function goTo({ line, column }) {
  const area = document.querySelector(".editor textarea");
  const at =
    area.value
      .split("\n")
      .slice(0, line - 1)
      .join("\n").length +
    (line > 1) +
    Math.max(0, column - 1);
  area.focus();
  area.setSelectionRange(at, at);
}

function coloured(sql) {
  if (sql.length > MOST_COLOURED) return sql;
  const pieces = [];
  // Where the keywords are in capitals, a column that is named like one is not taken for it.
  const spelling = /CREATE|SELECT/.test(sql) ? (word) => word : (word) => word.toUpperCase();
  let done = 0;
  for (const { 0: piece, index, groups } of sql.matchAll(PIECE)) {
    const kind = Object.keys(groups).find((name) => groups[name] !== undefined);
    if (kind === "word" && !KEYWORDS.has(spelling(piece))) continue;
    pieces.push(sql.slice(done, index), h("span", { class: `sql-${kind}` }, piece));
    done = index + piece.length;
  }
  return [...pieces, sql.slice(done)];
}

function underline(lines, { line, column, length }) {
  const letters = [...lines[line - 1]];
  const start = Math.max(0, column - 1);
  return h(
    "pre.underline",
    { "aria-hidden": "true" },
    "\n".repeat(line - 1) + letters.slice(0, start).join(""),
    h("mark", null, letters.slice(start, start + length).join("") || " "),
  );
}
