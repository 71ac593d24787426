// The nodes of a saved placement, each of which is a server of its own.

import { h } from "./dom.js";
import { listed, plural } from "./format.js";
import { badge, muted, notice, panel, table } from "./parts.js";
import { store } from "./store.js";

const MOST_NODES = 200;
const MOST_NOTICES = 3;
const HEALTH = { ok: ["good", "Live"], degraded: ["warn", "Degraded"], stalled: ["bad", "Stalled"] };
const SILENT = ["bad", "No answer"];

const troubled = () => (store.summary.nodes ?? []).filter(({ health }) => health && health !== "ok");

export function nodesPanel() {
  const { nodes } = store.summary;
  const worstFirst = nodes.toSorted((a, b) => (a.health === "ok") - (b.health === "ok"));
  const state = ({ health }) => badge(...(Object.hasOwn(HEALTH, health) ? HEALTH[health] : SILENT));
  return panel(
    { title: "Nodes", aside: muted(plural(nodes.length, "node")) },
    table(
      [
        ["Node", ({ name }) => h("strong", null, name)],
        ["State", state],
        ["Problems", ({ problems }) => problems.join(" ") || muted("–"), "wide"],
      ],
      worstFirst.slice(0, MOST_NODES),
      ({ name }) => name,
    ),
  );
}

/** For the top of every view. */
export function nodeNotices() {
  const { covers, elsewhere, rules } = store.summary;
  const obstacles = Object.entries(rules?.waiting_for ?? {}).map((entry) => entry.join(" "));
  const problems = troubled().map(({ name, problems }) => `${name}: ${problems[0] ?? ""}`);
  return [
    elsewhere?.length > 0 &&
      notice("warn", `The figures cover ${listed(covers)}. No answer from ${listed(elsewhere)}.`),
    ...problems.slice(0, MOST_NOTICES).map((problem) => notice("warn", problem)),
    obstacles.length > 0 && notice("info", `A change of the rules waits: ${listed(obstacles)}.`),
  ];
}
