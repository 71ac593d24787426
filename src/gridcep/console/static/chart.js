// A measured value over time, against its bound. The plot stretches, and its labels are ordinary text.

import { h } from "./dom.js";
import { time } from "./format.js";
import { set, store } from "./store.js";

const WIDTH = 1000;
const HEIGHT = 100;
const SHORTEST_MS = 30_000;
// The moment under the pointer, which all charts show together.
const pointer = { at: null };

/** The samples of the last `span` milliseconds, as pairs of time and value. */
export function series(read, span) {
  const from = store.summary.at - span;
  return store.samples.filter((sample) => sample.at >= from).map((sample) => [sample.at, read(sample)]);
}

/** Reads one figure of a stream from a sample. Only a latency can be absent without being 0. */
export function ofStream(name, key) {
  return ({ streams }) =>
    Object.hasOwn(streams, name) ? (streams[name][key] ?? (key === "latency" ? null : 0)) : null;
}

export function highest(points) {
  const known = points.map(([, amount]) => amount).filter((amount) => amount !== null);
  return known.length ? Math.max(...known) : null;
}

export function sparkline(points, { bound, tone = "info", dots } = {}) {
  const scale = scaleOf(points, 1.1 * Math.max(highest(points), bound ?? 0) || 1);
  return h("div.sparkline", { class: tone, "aria-hidden": "true" }, plot(points, scale, { bound, dots }));
}

/** With `dots`, each value stands alone, as the latencies of rare results do. `top` fixes the axis. */
export function chart(points, { label, spell, bound, dots, top, tone = "info" }) {
  const peak = highest(points);
  const scale = scaleOf(points, top ?? roundUp(Math.max(peak, 1.1 * (bound ?? 0))));
  const pointed = nearest(points, pointer.at);
  const onpointermove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    set(pointer, { at: scale.from + ((event.clientX - box.left) / box.width) * (scale.to - scale.from) });
  };
  const reading = pointed
    ? `${time(pointed[0])} · ${spell(pointed[1])}`
    : peak === null
      ? "no results"
      : `peak ${spell(peak)}`;
  return h(
    "figure.chart",
    { class: tone },
    h("figcaption", null, h("span", null, label), h("span.muted", null, reading)),
    h(
      "div.chart-y",
      { "aria-hidden": "true" },
      [scale.top, scale.top / 2, 0].map((amount) => h("span", null, spell(amount))),
    ),
    h(
      "div.chart-plot",
      { onpointermove, onpointerleave: () => set(pointer, { at: null }) },
      plot(points, scale, { bound, dots, grid: true, cursor: pointed?.[0] }),
      bound !== undefined &&
        h("span.chart-bound", { style: { top: `${scale.y(bound)}%` } }, `limit ${spell(bound)}`),
    ),
    h(
      "div.chart-x",
      { "aria-hidden": "true" },
      [scale.from, (scale.from + scale.to) / 2, scale.to].map((at) => h("span", null, time(at))),
    ),
  );
}

function scaleOf(points, top) {
  const to = store.summary.at;
  const from = Math.min(points[0]?.[0] ?? to, to - SHORTEST_MS);
  const x = (at) => ((WIDTH * (at - from)) / (to - from)).toFixed(1);
  return { from, to, top, x, y: (amount) => (HEIGHT * (1 - amount / top)).toFixed(1) };
}

function plot(points, { x, y }, { bound, dots, grid, cursor }) {
  const known = points.filter(([, amount]) => amount !== null);
  const marks = (chosen) => chosen.map(([at, amount]) => `M${x(at)} ${y(amount)}h0`).join("");
  const line = known.map(([at, amount]) => `${x(at)} ${y(amount)}`).join("L");
  const trace = line &&
    !dots && [
      h("path.area", { d: `M${x(known[0][0])} ${HEIGHT}L${line}V${HEIGHT}z` }),
      h("path.line", { d: `M${line}` }),
    ];
  return h(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("path.grid", {
      d: (grid ? [0, HEIGHT / 2, HEIGHT] : [HEIGHT]).map((at) => `M0 ${at}H${WIDTH}`).join(""),
    }),
    trace || null,
    dots && h("path.dots", { d: marks(known.filter(([, amount]) => !(amount > bound))) }),
    bound !== undefined && h("path.bound", { d: `M0 ${y(bound)}H${WIDTH}` }),
    h("path.breaches", { d: marks(known.filter(([, amount]) => amount > bound)) }),
    cursor !== undefined && h("path.cursor", { d: `M${x(cursor)} 0V${HEIGHT}` }),
  );
}

function nearest(points, at) {
  const known = at === null ? [] : points.filter(([, amount]) => amount !== null);
  return known.reduce(
    (best, point) => (best && Math.abs(best[0] - at) < Math.abs(point[0] - at) ? best : point),
    null,
  );
}

/** So that the top of an axis and its half are both round numbers. */
function roundUp(amount) {
  if (amount <= 2) return 2;
  const power = 10 ** Math.floor(Math.log10(amount));
  return (
    power *
    [1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8, 10].find(
      (step) => step * power >= amount && Math.round(10 * step * power) % 20 === 0,
    )
  );
}
