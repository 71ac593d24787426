// The network with the operators on it, and the server's connections.

import { get } from "./api.js";
import { Camera } from "./camera.js";
import { h } from "./dom.js";
import { bandwidth, count, duration, figure, plural } from "./format.js";
import { byStream, drawMap, duties, kindOf, legend, marginFor, mark, operatorsOn } from "./map.js";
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
} from "./parts.js";
import { figures, set, store } from "./store.js";
import { layOut } from "./tree.js";

const MOST_LISTED = 200;
const TABS = [
  ["map", "Map"],
  ["connections", "Connections"],
];
const camera = new Camera();
// `network` is undefined until it has come, and null without a topology.
const view = { tab: "map", network: undefined, edition: null, units: {}, chosen: null, text: "" };

export const network = {
  title: "Network",
  refresh,
  drawn: () => camera.watch(document.querySelector(".map")),
  tools: () => view.network && segments("Subject", TABS, view.tab, (tab) => set(view, { tab })),
  render() {
    if (view.tab === "connections") return connections();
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
  const edition = JSON.stringify([store.run, store.edition, store.summary.lost_nodes]);
  // On a cluster, operators may move while the rules stay.
  if (
    edition !== view.edition ||
    (view.network?.planned === false && store.samples.at(-1)?.number % 10 === 0)
  ) {
    const described = await get("console/network");
    if (described) {
      const grid = layOut(described.nodes);
      camera.frame(grid, marginFor(grid));
    }
    set(view, { network: described, edition });
  }
  if (view.network?.planned === false && view.chosen) set(view, { units: await get("console/units") });
}

function choose(node) {
  set(view, { chosen: node.name });
  camera.show(node);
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
    h(
      "div.map",
      props,
      drawMap(view.network, camera, { lost: store.summary.lost_nodes, chosen: chosenNode(), choose }),
    ),
    h("div.map-foot", null, legend(), planned && muted("This server runs every operator itself.")),
  );
}

function nodeList() {
  const weight = (node) =>
    1000 * node.consumers.length + 10 * operatorsOn(node).length + Math.sign(node.units.length);
  const found = view.network.nodes
    .filter((node) => contains(`${node.name} ${node.role} ${duties(node)}`, view.text))
    .sort((a, b) => weight(b) - weight(a));
  const entry = (node) =>
    h(
      "button.node-entry",
      { type: "button", key: node.name, onclick: () => choose(node) },
      mark(kindOf(node, store.summary.lost_nodes)),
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
          found.length > MOST_LISTED &&
            h("p.note", null, `And ${count(found.length - MOST_LISTED)} more; search for them.`),
        )
      : empty("why", "Nothing matches", "No node has that name, role or rule."),
  );
}

function details(node) {
  const { nodes, links } = view.network;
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
      title: [node.name, store.summary.lost_nodes.includes(node.name) && badge("bad", "Lost")],
      aside: close,
    },
    h(
      "div.scroll.padded",
      null,
      facts([
        node.role && ["Role", node.role],
        ["Processor", `${figure(node.cpu)} × the reference`],
        ["Memory", node.memory === null ? "Unbounded" : `${count(node.memory)} events`],
        ["Expected use", `${count(node.units.reduce((sum, unit) => sum + unit.memory, 0))} events`],
      ]),
      section("Operators", [...byStream(operatorsOn(node))], streamEntry),
      section("Produces", [...byStream(node.units.filter((unit) => unit.produces))], ([name]) => name),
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

/** Units that run have figures of their own. For those that are only planned, the whole stream's are shown. */
function streamEntry([name, units]) {
  const runs = units.every((unit) => Object.hasOwn(view.units, unit.name));
  const total = (key) =>
    count(runs ? units.reduce((sum, unit) => sum + view.units[unit.name][key], 0) : figures(name)[key]);
  return [
    store.streams.has(name) ? link("rules", name) : name,
    muted(` ${total("queued")} queued · ${total("memory")} held${runs ? "" : " in all"}`),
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
      (row) => [h("code", null, row.address), row.failure && h("div.muted", null, row.failure)],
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
