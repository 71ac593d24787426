// The rule graph: a column for each stratum, and a card for each stream.

import { h } from "./dom.js";
import { count, plural, slowRate } from "./format.js";
import { badge, contains, empty, href, meter, muted, panel, priority, search } from "./parts.js";
import { figures, set, store } from "./store.js";
import { RECENT_MS, isSuspended, standing } from "./verdicts.js";

const MOST_CARDS = 120;
const CARD = { input: 66, query: 104, gap: 14 };
// A column has 100 units of width, of which its cards take this many.
const CARD_WIDTH = 76;
const view = { text: "", pointed: null };

export const graph = {
  title: "Rule graph",
  tools: () => search("Find a stream", view.text, (text) => set(view, { text })),
  render() {
    const found = chosenStreams();
    if (!found.length) {
      return panel(
        { title: "Streams by stratum" },
        view.text
          ? empty("why", "Nothing matches", "No stream has that in its name.")
          : empty("graph", "No streams yet", "Declare a stream under Rules."),
      );
    }
    const more =
      found.length > MOST_CARDS && `${MOST_CARDS} of ${count(found.length)} streams; search for the others`;
    const aside = muted(more || "Each stratum reads only from those to its left. A dashed line is idle.");
    return panel(
      { title: "Streams by stratum", aside, class: "fill" },
      h("div.scroll.padded", null, picture(arrange(found.slice(0, MOST_CARDS)))),
    );
  },
};

/** Those that match, and all that feeds them. */
function chosenStreams() {
  const names = new Set(
    store.program.streams.filter(({ name }) => contains(name, view.text)).map(({ name }) => name),
  );
  for (const name of names) for (const read of store.streams.get(name)?.reads ?? []) names.add(read);
  return store.program.streams.filter(({ name }) => names.has(name));
}

/** A card stands as near as it can to the mean height of those that it reads. An input follows its readers. */
function arrange(streams) {
  const cards = new Map(
    streams.map((stream) => [
      stream.name,
      { stream, top: 0, height: stream.kind === "query" ? CARD.query : CARD.input },
    ]),
  );
  const strata = Array.from({ length: Math.max(...streams.map((stream) => stream.stratum)) + 1 }, () => []);
  for (const card of cards.values()) {
    strata[card.stream.stratum].push(card);
    card.reads = card.stream.reads.map((name) => cards.get(name)).filter(Boolean);
  }
  for (const stratum of strata) stack(stratum, (card) => card.reads);
  stack(strata[0], (input) => [...cards.values()].filter((card) => card.reads.includes(input)).slice(0, 3));
  return strata;
}

function stack(stratum, neighboursOf) {
  const wish = (card) => {
    const others = neighboursOf(card);
    return others.length ? others.reduce((sum, other) => sum + middle(other), 0) / others.length : Infinity;
  };
  const packed = stratum.some((card) => card.stream.stratum === 1);
  let free = 0;
  for (const [card, height] of stratum.map((each) => [each, wish(each)]).sort((a, b) => a[1] - b[1] || 0)) {
    card.top = packed || height === Infinity ? free : Math.max(free, height - card.height / 2);
    free = card.top + card.height + CARD.gap;
  }
}

const middle = (card) => card.top + card.height / 2;

function picture(strata) {
  const cards = strata.flat();
  const height = Math.max(...cards.map((card) => card.top + card.height));
  const width = 100 * (strata.length - 1) + CARD_WIDTH;
  const across = (stratum) => ({
    left: `${(100 * 100 * stratum) / width}%`,
    width: `${(100 * CARD_WIDTH) / width}%`,
  });
  const heading = (stratum, number) =>
    h(
      "h3",
      { style: across(number) },
      number ? `Stratum ${number}` : "Stratum 0 · inputs",
      muted(` ${plural(stratum.length, "stream")}`),
    );
  return h(
    "div.strata",
    { style: { "--width": width, height: `${height}px` } },
    h(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", "aria-hidden": "true" },
      cards.flatMap((card) => card.reads.map((source) => edge(source, card))),
    ),
    strata.map((stratum, number) => [
      heading(stratum, number),
      stratum.toSorted((a, b) => a.top - b.top).map((card) => streamCard(card, across(number))),
    ]),
  );
}

function edge(source, target) {
  const [from, to] = [100 * source.stream.stratum + CARD_WIDTH, 100 * target.stream.stratum];
  // One that skips a stratum arrives lower, so that it does not seem to come from the card in between.
  const skips = target.stream.stratum - source.stream.stratum > 1;
  const [start, end] = [middle(source), skips ? target.top + target.height - 12 : middle(target)];
  const bend = (100 - CARD_WIDTH) / 2;
  const lane = target.top + target.height + CARD.gap / 2;
  const d = skips
    ? `M${from} ${start}C${from + bend} ${start} ${from + bend} ${lane} ${from + 2 * bend} ${lane}H${to - 2 * bend}C${to - bend} ${lane} ${to - bend} ${end} ${to} ${end}`
    : `M${from} ${start}C${from + bend} ${start} ${to - bend} ${end} ${to} ${end}`;
  const flow = meanRate(source.stream.name);
  const pointed = [source.stream.name, target.stream.name].includes(view.pointed);
  return h("path.edge", {
    d,
    class: `${flow ? "busy" : "idle"}${pointed ? " pointed" : ""}`,
    "stroke-width": 1.25 + Math.min(3, Math.log10(1 + flow)),
  });
}

/** Of the last seconds or, for rare events, of the last minute. */
function meanRate(name) {
  if (isSuspended({ name })) return 0;
  const recent = store.samples.filter(
    ({ at, streams }) => at > store.summary.at - RECENT_MS && Object.hasOwn(streams, name),
  );
  if (!recent.length) return figures(name).now.events ?? 0;
  const mean = (samples) =>
    samples.reduce((sum, { streams }) => sum + (streams[name].events ?? 0), 0) / samples.length;
  return mean(recent.slice(-3)) >= 2 ? mean(recent.slice(-3)) : mean(recent);
}

/** Without the operators that it shares, if it has others. */
function work({ operators }) {
  const own = operators.filter((operator) => !operator.shared);
  return (own.length ? own : operators).map((operator) => operator.description).join(" → ");
}

function streamCard({ stream, top, height }, across) {
  const { name, kind, qos } = stream;
  const { queued, memory, events } = figures(name);
  const [tone, word] = standing(stream);
  const point = (pointed) => () => set(view, { pointed });
  const props = {
    key: name,
    href: href("rules", name),
    class: kind,
    style: { ...across, top: `${top}px`, height: `${height}px` },
    title: [
      name,
      word,
      stream.reads.length > 0 && `Reads ${stream.reads.join(", ")}`,
      ...stream.operators.map((each) => each.description),
    ]
      .filter(Boolean)
      .join("\n"),
    onpointerenter: point(name),
    onfocus: point(name),
    onpointerleave: point(null),
    onblur: point(null),
  };
  const amount = (label, text) => h("span", null, h("b", null, text), " ", muted(label));
  return h(
    "a.stream-card",
    props,
    h(
      "span.card-head",
      null,
      kind !== "table" && priority(stream.priority),
      h("strong", null, name),
      tone ? badge(tone, word) : kind !== "query" && muted(kind),
    ),
    kind === "query" && h("span.card-work", null, work(stream)),
    h(
      "span.card-figures",
      null,
      kind === "table"
        ? amount("rows", count(events))
        : amount(kind === "input" ? "in" : "out", slowRate(meanRate(name))),
      amount("queued", count(queued)),
      kind === "query" && amount("held", count(memory)),
    ),
    qos.memory_events !== undefined && meter(memory / qos.memory_events, tone === "warn" ? "warn" : "info"),
  );
}
