// The network with the operators on it, and the server's connections.

import { get } from "./api.js";
import { Camera } from "./camera.js";
import { h } from "./dom.js";
import { bandwidth, count, duration, figure, listed, plural } from "./format.js";
import { byStream, drawMap, duties, isLost, kindOf, legend, marginFor, mark, operatorsOn } from "./map.js";
import {
  badge,
  button,
  contains,
  empty,
  facts,
  link,
  menu,
  muted,
  notice,
  panel,
  search,
  segments,
  table,
  unlisted,
} from "./parts.js";
import { figures, set, store } from "./store.js";
import { layOut } from "./tree.js";
import { nodesPanel } from "./nodes.js";
import { total, workersPanel } from "./workers.js";

const MOST_LISTED = 200;
const TABS = [
  ["map", "Map"],
  ["connections", "Connections"],
];
const camera = new Camera();
// `network` is undefined until it has come, and null without a topology.
const view = { tab: "map", network: undefined, edition: null, units: [], chosen: null, text: "" };

export const network = {
  title: "Network",
  badge: () => store.summary.lost_nodes.length,
  refresh,
  drawn: () => camera.watch(document.querySelector(".map")),
  tools: () => view.network && segments("Subject", TABS, view.tab, (tab) => set(view, { tab })),
  render() {
    if (view.network && view.tab === "connections") return connections();
    if (view.network === undefined)
      return panel(
        { title: "Network" },
        empty("network", "Placing the operators…", "This can take a few seconds on a large network."),
      );
    if (view.network)
      return h(
        "div.split.narrow-side.fill",
        null,
        picture(),
        chosenNode() ? details(chosenNode()) : nodeList(),
      );
    if (store.summary.nodes) return [nodesPanel(), connections()];
    if (store.summary.workers) return [workersPanel(view.units), connections()];
    const advice = [
      "Start it with ",
      h("code", null, "--topology FILE"),
      " to see the network, and where each operator belongs on it.",
    ];
    return [
      panel({ title: "Network" }, empty("network", "This server has no topology", advice)),
      connections(),
    ];
  },
};

const chosenNode = () => view.network.nodes.find((node) => node.name === view.chosen);

async function refresh() {
  // On a cluster, operators may move while the rules stay. That starts a new incarnation.
  const edition = JSON.stringify([store.run, store.edition, store.summary.incarnation]);
  if (edition !== view.edition) {
    const described = await get("console/network");
    if (described) camera.frame(layOut(described.nodes), marginFor);
    set(view, { network: described, edition });
  }
  const showsUnits = view.network ? !view.network.planned && view.chosen : store.summary.workers;
  if (showsUnits) set(view, { units: await get("console/units") });
}

function choose(node) {
  set(view, { chosen: node.name });
  camera.show(node);
  refresh().catch(() => {});
}

function picture() {
  const { nodes, links, planned, fault } = view.network;
  const aside = [
    button(null, () => camera.zoom(), { symbol: "add", "aria-label": "Zoom in", title: "Zoom in (+)" }),
    button(null, () => camera.zoomOut(), { symbol: "less", "aria-label": "Zoom out", title: "Zoom out (-)" }),
    button(null, () => camera.fit(), { symbol: "fit", "aria-label": "Show all", title: "Show all (0)" }),
  ];
  const title = [
    planned ? "Planned placement" : "Placement",
    muted(`${plural(nodes.length, "node")} · ${plural(links.length, "link")}`),
  ];
  const props = {
    tabindex: 0,
    role: "application",
    "aria-label": "Map. Arrows pan, plus and minus zoom, 0 shows all.",
    ...camera.handlers(),
  };
  return panel(
    { title, aside },
    fault && notice("warn", `The operators cannot be placed: ${fault}`),
    h("div.map", props, drawMap(view.network, camera, { chosen: chosenNode(), choose })),
    h("div.map-foot", null, legend(), planned && muted("This server runs every operator itself.")),
  );
}

function nodeList() {
  const weight = (node) =>
    10_000 * isLost(node) +
    1000 * node.consumers.length +
    10 * operatorsOn(node).length +
    Math.sign(node.units.length);
  const found = view.network.nodes
    .filter((node) => contains(`${node.name} ${node.role} ${duties(node)}`, view.text))
    .sort((a, b) => weight(b) - weight(a));
  const entry = (node) =>
    h(
      "button.node-entry",
      { type: "button", key: node.name, onclick: () => choose(node) },
      mark(kindOf(node)),
      h("strong", null, node.name),
      h("span.clipped.muted", null, duties(node)),
    );
  return panel(
    { title: "Nodes", aside: search("Find a node", view.text, (text) => set(view, { text })) },
    found.length
      ? h(
          "div.scroll",
          null,
          menu("Nodes", found.slice(0, MOST_LISTED).map(entry)),
          unlisted(found, MOST_LISTED),
        )
      : empty("why", "Nothing matches", "No node has that name, role or rule."),
  );
}

function details(node) {
  const { nodes, links } = view.network;
  const [worker] =
    Object.entries(store.summary.workers ?? {}).find(([, own]) => own.includes(node.name)) ?? [];
  const neighbours = links
    .filter(({ a, b }) => a === node.index || b === node.index)
    .map((each) => ({ ...each, other: nodes[each.a + each.b - node.index] }));
  const section = (title, entries, entry) =>
    entries.length > 0 && [
      h("h3", null, title),
      h(
        "ul.plain",
        null,
        entries.slice(0, MOST_LISTED).map((each) => h("li", null, entry(each))),
      ),
    ];
  const close = button(null, () => set(view, { chosen: null }), {
    symbol: "close",
    "aria-label": "Back to all nodes",
    autofocus: true,
  });
  return panel(
    {
      key: "details",
      title: [node.name, isLost(node) && badge("bad", "Lost")],
      aside: close,
    },
    h(
      "div.scroll.padded",
      null,
      facts([
        node.role && ["Role", node.role],
        worker && ["Worker", worker],
        ["Processor", `${figure(node.cpu)} × the reference`],
        ["Memory", node.memory === null ? "Unbounded" : `${count(node.memory)} events`],
        ["Expected use", `${count(total(node.units, "memory"))} events`],
      ]),
      section("Operators", [...byStream(operatorsOn(node))], streamEntry),
      section("Produces", [...byStream(node.units.filter((unit) => unit.produces))], ([name, units]) => [
        name,
        standsInFor(units),
      ]),
      section("Receives", node.consumers, (end) => [
        link("alerts", end.query),
        muted(` expected after ${duration(end.latency_ms)}`),
      ]),
      section("Links", neighbours, (each) => [
        button(each.other.name, () => choose(each.other), { class: "as-link" }),
        h(
          "div.muted",
          null,
          `${duration(each.latency_ms)}${each.bps ? ` · ${bandwidth(each.bps)}` : ""} · ${plural(each.channels, "channel")}`,
        ),
      ]),
    ),
  );
}

/** The events of a lost producer enter at the nearest node that is left. */
function standsInFor(units) {
  const lost = units.flatMap((unit) => unit.producers).filter((name) => isLost({ name }));
  return lost.length > 0 && muted(` for ${listed(lost)}`);
}

/** Units that run have figures of their own. For those that are only planned, the whole stream's are shown. */
function streamEntry([name, units]) {
  const { planned } = view.network;
  const names = new Set(units.map((unit) => unit.name));
  const running = planned ? [figures(name)] : view.units.filter((unit) => names.has(unit.name));
  const [queued, held] = ["queued", "memory"].map((key) => count(total(running, key)));
  return [
    store.streams.has(name) ? link("rules", name) : name,
    running.length > 0 && muted(` ${queued} queued · ${held} held${planned ? " in all" : ""}`),
    units
      .slice(0, MOST_LISTED)
      .map((unit) => h("code.clipped", { title: unit.description }, unit.description ?? unit.name)),
  ];
}

function connections() {
  const { inputs, outputs } = store.summary;
  const rows = [
    ...inputs.map((each) => ({
      ...each,
      way: "In",
      state: each.connected ? badge("good", "Connected") : badge("bad", "Away"),
    })),
    ...outputs.map((each) => ({
      ...each,
      way: "Out",
      state: each.failure ? badge("bad", "Failing") : badge("good", "Working"),
    })),
  ];
  const columns = [
    ["Way", (row) => row.way],
    ["Stream", (row) => row.stream.replace(/^\$/, "")],
    [
      "Address",
      (row) => [
        row.address === "-" ? "Standard output" : h("code", null, row.address),
        row.failure && h("div.muted", null, row.failure),
      ],
      "wide",
    ],
    ["Waiting", (row) => (row.way === "Out" ? count(row.waiting) : ""), "number"],
    ["State", (row) => row.state],
  ];
  return panel(
    { title: "Connections" },
    rows.length
      ? table(columns, rows)
      : empty(
          "network",
          "No inputs or outputs",
          "Events are posted to this server, and results are read from it.",
        ),
  );
}
