// Events on one axis of time, a row each.

import { h } from "./dom.js";
import { duration, isMoment, plural, time } from "./format.js";
import { icon } from "./icons.js";
import { muted, values } from "./parts.js";

const MOST_ROWS = 200;

/** A row is {title, time, detail}, and may have a `tone`, and a `depth` below the row that it caused. */
export function timeline(rows) {
  const moments = rows.map((row) => Date.parse(row.time)).filter(Number.isFinite);
  const first = Math.min(...moments);
  const span = Math.max(...moments) - first;
  const line = (row) => {
    const offset = Date.parse(row.time) - first;
    const width = `${span ? (100 * offset) / span : 100}%`;
    return h(
      "li",
      { class: row.depth ? "cause" : row.tone, style: { "--depth": row.depth ?? 0 } },
      h(
        "div.timeline-title",
        null,
        h("strong", null, row.tone && icon(row.tone), row.title),
        muted(time(row.time, true)),
      ),
      h("div.timeline-track", null, Number.isFinite(offset) && h("span", { style: { width } })),
      h("div.timeline-offset", null, Number.isFinite(offset) && `+${duration(offset)}`),
      h("div.timeline-detail", null, row.detail),
    );
  };
  return [
    h("ol.timeline", null, rows.slice(0, MOST_ROWS).map(line)),
    rows.length > MOST_ROWS && h("p.note", null, `And ${plural(rows.length - MOST_ROWS, "more event")}.`),
  ];
}

/** The rows for the events behind a result. The causes of an event stand before it, indented. */
export function evidenceRows(events, depth = 0) {
  return events
    .toSorted((a, b) => Date.parse(a.time) - Date.parse(b.time))
    .flatMap((event) => [
      ...evidenceRows(event.causes ?? [], depth + 1),
      {
        title: event.type,
        time: event.time,
        detail: values(withoutTime(event.attributes, event.time)),
        depth,
      },
    ]);
}

/** The row shows the event's time already. */
export function withoutTime(attributes, moment) {
  return Object.fromEntries(Object.entries(attributes).filter(([, content]) => !isMoment(content, moment)));
}
