// Whether each query keeps its requirements, judged over a span of time.

import { figures, queries, store } from "./store.js";

export const RECENT_MS = 60_000;

export const policyOf = (name) => store.summary.policies?.find((policy) => policy.query === name);

export const isSuspended = ({ name }) => store.summary.suspended.includes(name);

const hasLimit = ({ qos }) => qos.latency_ms !== undefined || qos.memory_events !== undefined;

/** The queries that require something: those with a limit to measure against first, and then by priority. */
export function demanding() {
  return queries()
    .filter((query) => query.requirements.length)
    .sort((a, b) => hasLimit(b) - hasLimit(a) || a.priority - b.priority);
}

/** The tone and word for any stream; none for one that requires nothing and runs as it should. */
export function standing(stream) {
  const [tone, word] = stream.requirements.length || isSuspended(stream) ? verdict(stream) : [];
  return figures(stream.name).hot && tone !== "bad" && tone !== "warn" ? ["warn", "Hot key"] : [tone, word];
}

/** A tone and its word. */
export function verdict(query, span = RECENT_MS) {
  if (isSuspended(query)) return ["bad", "Suspended"];
  const isRecent = (key) => store.summary.at - figures(query.name)[key] <= span;
  if (isRecent("overdue_at")) return ["bad", "Violated"];
  if (policyOf(query.name)?.met === false) return ["bad", "Below quality"];
  if (figures(query.name).now.shed) return ["warn", "Shedding"];
  if (isRecent("shed_at")) return ["warn", "Has shed"];
  const unproven = query.qos.latency_ms !== undefined && !figures(query.name).events;
  return unproven ? ["idle", "No results"] : ["good", "Kept"];
}

export const troubled = () => demanding().filter((query) => verdict(query)[0] === "bad").length;

/** Some of these queries in their order, leaving out those in trouble last. */
export function mostTelling(candidates, most) {
  if (candidates.length <= most) return candidates;
  const chosen = new Set([...candidates.filter((query) => verdict(query)[0] === "bad"), ...candidates]);
  const kept = new Set([...chosen].slice(0, most));
  return candidates.filter((query) => kept.has(query));
}
