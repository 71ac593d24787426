// Whether each query keeps its requirements, judged over a span of time.

import { figures, queries, store } from "./store.js";

export const RECENT_MS = 60_000;

export const policyOf = (name) => store.summary.policies?.find((policy) => policy.query === name);

export const isSuspended = ({ name }) => store.summary.suspended.includes(name);

export const isStopped = ({ name }) => Boolean(figures(name).failure);

const happened = (name, key, span) => store.summary.at - figures(name)[key] <= span;

export const hasShed = ({ name }, span = RECENT_MS) => happened(name, "shed_at", span);

/** A tone and word if a query has failed, or has lost events other than by shedding. */
export function mishap(query, span = RECENT_MS) {
  if (isStopped(query)) return ["bad", "Stopped"];
  if (figures(query.name).failed_keys) return ["bad", "Keys set aside"];
  if (happened(query.name, "dropped_at", span)) return ["warn", "Lost events"];
  return happened(query.name, "late_at", span) ? ["warn", "Late events"] : null;
}

const hasLimit = ({ qos }) => qos.latency_ms !== undefined || qos.memory_events !== undefined;

/** The queries that require something: those with a limit to measure against first, and then by priority. */
export function demanding() {
  return queries()
    .filter((query) => query.requirements.length)
    .sort((a, b) => hasLimit(b) - hasLimit(a) || a.priority - b.priority);
}

/** The tone and word for any stream; none for one that requires nothing and runs as it should. */
export function standing(stream) {
  const isJudged = stream.requirements.length || isSuspended(stream) || mishap(stream);
  const [tone, word] = isJudged ? verdict(stream) : [];
  return figures(stream.name).hot && tone !== "bad" && tone !== "warn" ? ["warn", "Hot key"] : [tone, word];
}

/** A tone and its word. */
export function verdict(query, span = RECENT_MS) {
  if (isSuspended(query)) return ["bad", "Suspended"];
  const lost = mishap(query, span);
  if (lost?.[0] === "bad") return lost;
  if (happened(query.name, "overdue_at", span)) return ["bad", "Violated"];
  if (policyOf(query.name)?.met === false) return ["bad", "Below quality"];
  if (figures(query.name).now.shed) return ["warn", "Shedding"];
  if (lost) return lost;
  if (hasShed(query, span)) return ["warn", "Has shed"];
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
