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
  const operators = [...Map.groupBy(units, (unit) => unit.stage).values()];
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
    operators.length > MOST_OPERATORS &&
      h("p.note", null, `And ${count(operators.length - MOST_OPERATORS)} more.`),
  );
}

function operator(replicas) {
  const [{ stream, operator: description, hot }] = replicas;
  return [
    store.streams.get(stream)?.kind === "query" ? link("rules", stream) : h("strong", null, stream),
    replicas.length > 1 && muted(` · ${replicas.length} replicas`),
    h("code.clipped", { title: description }, description),
    hot && h("div.hot", null, badge("warn", "Hot key"), " ", hotKey(hot)),
  ];
}

export const hotKey = ({ key, share: part, replicas }) =>
  `${key.slice(0, 100) || "One context instance"} has about ${percent(part)} of the events, so ${replicas} replicas ` +
  `can be at most ${(1 / part).toFixed(1)} times as fast as one.`;

/** What one worker does of an operator's work. It has several replicas if it stands in for a lost worker. */
function share(replicas, worker) {
  const own = replicas.filter((unit) => unit.worker === worker);
  if (!own.length) return muted("–");
  const part = total(own, "processed") / (total(replicas, "processed") || 1);
  return [
    h("div", null, `${figure(total(own, "processed"))} in`),
    replicas.length > 1 && h("div", null, meter(part), ` ${percent(part)}`),
    h(
      "div.muted",
      null,
      `${figure(total(own, "memory"))} held`,
      own.length > 1 && ` · ${own.length} replicas`,
    ),
  ];
}
