// A cluster without a topology: a row for each operator, and a column for each worker.

import { h } from "./dom.js";
import { count, figure, percent, plural } from "./format.js";
import { badge, empty, link, meter, muted, panel, table } from "./parts.js";
import { store } from "./store.js";

const MOST_OPERATORS = 200;

export const total = (units, key) => units.reduce((sum, unit) => sum + unit[key], 0);

export function workersPanel(units) {
  const { workers, lost_nodes: lost, recoveries } = store.summary;
  const names = [...Object.keys(workers), ...lost].sort((a, b) =>
    a.localeCompare(b, "en", { numeric: true }),
  );
  const operators = [...Map.groupBy(units, (unit) => unit.stream).values()].flatMap(notable);
  const column = (name) => [
    [name, lost.includes(name) && h("div", null, badge("bad", "Lost"))],
    (replicas) => share(replicas, name),
    "share",
  ];
  const aside = muted(
    `${plural(Object.keys(workers).length, "worker")} alive · ${plural(recoveries, "recovery", "recoveries")}`,
  );
  return panel(
    { title: "Operators by worker", aside, class: "workers" },
    operators.length
      ? table(
          [["Operator", operator, "wide"], ...names.map(column)],
          operators.slice(0, MOST_OPERATORS),
          ([first]) => first.stage,
        )
      : empty("network", "No operator runs", "They are listed here once the workers have started them."),
    h(
      "p.note",
      null,
      "Events that each worker has taken in, its share of them, and ×2 where it has two replicas.",
    ),
    operators.length > MOST_OPERATORS &&
      h("p.note", null, `And ${count(operators.length - MOST_OPERATORS)} more.`),
  );
}

/** The replicas of each of a stream's operators. Those that only choose columns would crowd the others out. */
function notable(units) {
  const working = units.filter((unit) => !unit.projects);
  return [...Map.groupBy(working.length ? working : units, (unit) => unit.stage).values()];
}

function operator(replicas) {
  const [{ stream, operator: description, hot }] = replicas;
  return [
    store.streams.get(stream)?.kind === "query" ? link("rules", stream) : h("strong", null, stream),
    replicas.length > 1 && muted(` · ${replicas.length} replicas`),
    h("code.clipped", { title: description }, description),
    hot && h("div.hot", { title: hotKey(hot) }, badge("warn", "Hot key"), " ", keyOf(hot)),
  ];
}

const keyOf = ({ key }) => key.slice(0, 100) || "one context instance";

export const hotKey = (hot) =>
  `About ${percent(hot.share)} of the events have ${keyOf(hot)}, so ${hot.replicas} replicas ` +
  `can be at most ${(1 / hot.share).toFixed(1)} times as fast as one.`;

/** What one worker does of an operator's work. It may have several replicas. */
function share(replicas, worker) {
  const own = replicas.filter((unit) => unit.worker === worker);
  if (!own.length) return muted("–");
  const part = total(own, "processed") / (total(replicas, "processed") || 1);
  const held = total(own, "memory");
  return [
    h("div", null, `${figure(total(own, "processed"))} in`, own.length > 1 && muted(` ×${own.length}`)),
    own.length < replicas.length && h("div", null, meter(part), ` ${percent(part)}`),
    held > 0 && h("div.muted", null, `${figure(held)} held`),
  ];
}
