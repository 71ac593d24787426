// Draws a network. In a small one each node is a card, if there is room; else it is a mark, and a name wherever one fits.

import { h } from "./dom.js";
import { duration, plural } from "./format.js";
import { icon } from "./icons.js";
import { muted } from "./parts.js";
import { store } from "./store.js";
import { SMALL } from "./tree.js";
import { standing } from "./verdicts.js";

const CARD = { narrowest: 120, widest: 216, gap: 50, edge: 10, lowest: 58, head: 41, line: 18, mostLines: 8 };
const LETTER = 6.4;
const SHAPES = {
  consumer: "M0-8 8 0 0 8-8 0z",
  operator: "M-4-4h8v8h-8z",
  producer: "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  relay: "M-1.5 0a1.5 1.5 0 1 0 3 0a1.5 1.5 0 1 0-3 0",
  lost: "M-7-4-4-7 0-3 4-7 7-4 3 0 7 4 4 7 0 3-4 7-7 4-3 0z",
};
const RANKS = ["lost", "consumer", "operator", "producer", "relay"];
const LEGEND = {
  consumer: "Receives results",
  operator: "Runs operators",
  producer: "Only produces",
  relay: "Relays",
};

export const operatorsOn = (node) => node.units.filter((unit) => !unit.produces);
export const byStream = (units) => Map.groupBy(units, (unit) => unit.stream ?? "Shared");

/** Around a small network, room for half of the widest card that its columns allow. */
export function marginFor(grid, size) {
  const card = Math.min(CARD.widest, (size.x + CARD.gap - 2 * CARD.edge) / grid.columns - CARD.gap);
  return card >= CARD.narrowest && grid.rows <= 16 ? { x: card / 2 + CARD.edge, y: 64 } : { x: 56, y: 40 };
}

export const isLost = (node) => store.summary.lost_nodes.includes(node.name);

export function kindOf(node) {
  if (isLost(node)) return "lost";
  return node.consumers.length
    ? "consumer"
    : operatorsOn(node).length
      ? "operator"
      : node.units.length
        ? "producer"
        : "relay";
}

export const mark = (kind) =>
  h(
    "svg.icon.mark",
    { viewBox: "-9 -9 18 18", class: kind, "aria-hidden": "true" },
    h("path", { d: SHAPES[kind] }),
  );
export const legend = () =>
  h(
    "div.legend",
    null,
    Object.entries(LEGEND).map(([kind, text]) => h("span", null, mark(kind), text)),
    store.summary.lost_nodes.length > 0 && h("span", null, mark("lost"), "Lost"),
  );

/** A few words on what a node does. */
export function duties(node) {
  if (isLost(node)) return "does not answer";
  const names = (units) => [...byStream(units).keys()].join(", ");
  if (operatorsOn(node).length)
    return `${plural(operatorsOn(node).length, "operator")}: ${names(operatorsOn(node))}`;
  if (node.consumers.length) return `receives ${plural(node.consumers.length, "query", "queries")}`;
  return node.units.length ? `produces ${names(node.units)}` : "relays";
}

export function drawMap({ nodes, links }, camera, { chosen, choose }) {
  const [project, cell, { size }] = [camera.projection(), camera.cell, camera];
  const all = nodes.map((node) => ({ node, kind: kindOf(node), ...project(node) }));
  const visible = all.filter(
    ({ x, y }) =>
      x > -CARD.widest && y > -CARD.widest && x < size.x + CARD.widest && y < size.y + CARD.widest,
  );
  const width = Math.min(CARD.widest, cell.x - CARD.gap);
  const cards = nodes.length <= SMALL && width >= CARD.narrowest && cell.y >= CARD.lowest;
  const reach = cards ? width / 2 : 0;
  const entry = ({ node, x, y, kind }) => {
    const style = { left: `${x}px`, top: `${y}px`, width: `${width}px` };
    const room = Math.floor((cell.y * node.leaves - CARD.head) / CARD.line);
    return h(
      "div.node-card",
      {
        key: node.name,
        class: `${kind}${node === chosen ? " chosen" : ""}`,
        onclick: () => choose(node),
        style,
      },
      h(
        "span.card-head",
        null,
        mark(kind),
        h("strong", null, node.name),
        muted(kind === "lost" ? "lost" : width > 170 && node.role),
      ),
      workLines(node, Math.min(room, CARD.mostLines)),
    );
  };
  const symbol = ({ node, x, y, kind }) =>
    h(
      "path.mark",
      {
        key: node.name,
        d: SHAPES[kind],
        class: kind,
        transform: `translate(${x} ${y})`,
        onclick: () => choose(node),
      },
      h("title", null, `${node.name}: ${duties(node)}`),
    );
  const ring = all.find(({ node }) => node === chosen);
  return [
    h(
      "svg",
      { "aria-hidden": "true" },
      wires(links, all, reach),
      cards
        ? latencies(links, all, reach)
        : [
            ring && h("circle.ring", { cx: ring.x, cy: ring.y, r: 12 }),
            visible
              .filter(({ kind }) => kind !== "relay" || cell.x > 12)
              .sort((a, b) => rank(b) - rank(a))
              .map(symbol),
            labels(visible, cell, size, chosen),
          ],
    ),
    cards && visible.map(entry),
  ];
}

/** The operators by stream, each with its state if that is not good. */
function workLines(node, room) {
  const groups = [...byStream(operatorsOn(node))];
  if (!groups.length || (room < 2 && groups.length > 1)) return h("span.clipped.muted", null, duties(node));
  const shown = groups.length > room ? groups.slice(0, Math.max(1, room - 1)) : groups;
  const line = ([name, units]) => {
    const [tone, word] = store.streams.has(name) ? standing(store.streams.get(name)) : [];
    const flag = ["warn", "bad"].includes(tone) && h("span.flag", { class: tone, title: word }, icon(tone));
    return h("span.work", null, h("span.clipped", null, name), flag, muted(`×${units.length}`));
  };
  return [shown.map(line), groups.length > shown.length && muted(`and ${groups.length - shown.length} more`)];
}

const rank = ({ kind }) => RANKS.indexOf(kind);

/** The end nearer the root first. Null for a link that closes a loop. */
function ends({ a, b }, all) {
  return all[b].node.parent === a ? [all[a], all[b]] : all[a].node.parent === b ? [all[b], all[a]] : null;
}

const elbow = (near, far, reach) =>
  reach ? near.x + reach + Math.min(14, (far.x - near.x - 2 * reach) / 2) : near.x;

/** One path for each kind of link, since there may be thousands. */
function wires(links, all, reach) {
  const paths = { loop: "", idle: "", busy: "", trunk: "" };
  for (const link of links) {
    const [near, far] = ends(link, all) ?? [];
    if (near)
      paths[link.channels > 8 ? "trunk" : link.channels ? "busy" : "idle"] +=
        `M${near.x} ${near.y}H${elbow(near, far, reach)}V${far.y}H${far.x}`;
    else paths.loop += `M${all[link.a].x} ${all[link.a].y}L${all[link.b].x} ${all[link.b].y}`;
  }
  return Object.entries(paths).map(([kind, d]) => h("path.wire", { class: kind, d }));
}

function latencies(links, all, reach) {
  return links.map((link) => {
    const [, far] = ends(link, all) ?? [];
    return (
      far &&
      far.x > 0 &&
      far.y > 0 &&
      far.x < 4000 &&
      far.y < 4000 &&
      h("text.latency", { x: far.x - reach - 4, y: far.y - 6 }, duration(link.latency_ms))
    );
  });
}

/** The most important nodes are named first, and no name covers another, or a mark. */
function labels(visible, cell, size, chosen) {
  const wanted = visible.filter((each) => each.kind !== "relay" || cell.x > 40 || each.node === chosen);
  const taken = wanted.map(({ x, y }) => ({ left: x - 5, right: x + 5, top: y - 4, bottom: y + 4 }));
  const isFree = (box) =>
    box.right <= size.x &&
    !taken.some(
      (other) =>
        box.left < other.right && other.left < box.right && box.top < other.bottom && other.top < box.bottom,
    );
  const parents = new Set(visible.map(({ node }) => node.parent));
  return wanted
    .sort((a, b) => (b.node === chosen) - (a.node === chosen) || rank(a) - rank(b))
    .map(({ node, kind, x, y }) => {
      const work = ` · ${duties(node)}`.slice(0, 48);
      const fits = cell.x > 20 && x + 16 + LETTER * (node.name.length + work.length) < size.x;
      const detail = fits && !parents.has(node.index) && kind === "operator" ? work : "";
      const width = LETTER * (node.name.length + detail.length);
      const beside = { left: x + (node === chosen ? 16 : 8), top: y - 5 };
      const places = [
        ...(parents.has(node.index) ? [] : [beside]),
        { left: x - width / 2, top: y - (node === chosen ? 24 : 18) },
        { left: x + 6, top: y + 6 },
        { left: x + 6 - width, top: y - (node === chosen ? 24 : 18) },
      ];
      const box = places
        .map(({ left, top }) => ({ left, top, right: left + width, bottom: top + 10 }))
        .find(isFree);
      if (!box) return null;
      taken.push(box);
      return h(
        "text.name",
        { class: kind, x: box.left, y: box.bottom - 1 },
        node.name,
        h("tspan", null, detail),
      );
    });
}
