// The frame around the views, and the loop that keeps them current.
//
// A view has a `title` and `render()`. It may have `tools()` for the top bar, a `badge()` count, `refresh()`
// to fetch what only it needs, `drawn()`, and `enter(name)` and `leave()` for the address "#/view/name".

import { alarms } from "./alarms.js";
import { alerts } from "./alerts.js";
import { forgetToken, hasToken } from "./api.js";
import { clocks, failureNotices } from "./clocks.js";
import { h, patch } from "./dom.js";
import { age, figure, listed, time, zone } from "./format.js";
import { graph } from "./graph.js";
import { icon } from "./icons.js";
import { brand, login } from "./login.js";
import { network } from "./network.js";
import { nodeNotices } from "./nodes.js";
import { overview } from "./overview.js";
import { badge, button, empty, href, muted, notice } from "./parts.js";
import { requirements } from "./requirements.js";
import { rules } from "./rules.js";
import { sensors } from "./sensors.js";
import { changed, onChange, poll, store } from "./store.js";
import { why } from "./why.js";

const VIEWS = { overview, alerts, alarms, requirements, clocks, sensors, graph, network, rules, why };
const POLL_MS = 1000;
const STALE_MS = 15_000;
const focused = new WeakSet();
const refreshing = new Set();
let current = "overview";

const isReady = () => Boolean(store.program && store.summary);

function draw() {
  const locked = store.connection === "locked";
  document.title = locked ? "gridcep" : `${VIEWS[current].title} · gridcep`;
  patch(document.getElementById("app"), [locked ? login() : frame(VIEWS[current])]);
  VIEWS[current].drawn?.();
  // A browser follows `autofocus` only as the page loads.
  const wanted = document.querySelector("[autofocus]");
  if (wanted && !focused.has(wanted)) {
    focused.add(wanted);
    wanted.focus({ preventScroll: true });
  }
}

function frame(view) {
  const waiting =
    store.connection === "lost"
      ? ["bad", "The server does not answer", "Trying again."]
      : ["idle", "Connecting…"];
  return h(
    "div.shell",
    null,
    button("Skip to the content", () => document.querySelector("main").focus(), { class: "skip" }),
    sidebar(),
    h(
      "header.topbar",
      null,
      h("h1", null, view.title),
      h("div.aside", null, isReady() && view.tools?.()),
      store.now > 0 && h("span.clock", null, time(store.now), " ", muted(zone())),
      h("span.connection", { role: "status" }, badge(...connection())),
      hasToken() && button("Lock", lock, { symbol: "lock" }),
    ),
    h(
      "main",
      { key: current, tabindex: -1, class: store.connection },
      isReady() ? [warning(), shortfall(), failureNotices(), view.render()] : empty(...waiting),
    ),
  );
}

function sidebar() {
  const entry = ([name, view]) => {
    const waiting = isReady() && view.badge?.();
    return h(
      "a",
      { href: href(name), "aria-current": name === current && "page" },
      icon(name),
      h("span", null, view.short ?? view.title),
      waiting > 0 && h("span.count", null, figure(waiting)),
    );
  };
  return h(
    "div.sidebar",
    null,
    brand(),
    h("nav", { "aria-label": "Views" }, Object.entries(VIEWS).map(entry)),
    isReady() &&
      h(
        "footer",
        null,
        h("div.clipped", { title: store.program.file }, store.program.file.split("/").at(-1)),
        muted(`Up for ${age(1000 * store.summary.uptime_seconds)}`),
      ),
  );
}

/** A large program is sampled less often. */
function isStale() {
  const usual = store.samples.length > 1 ? store.samples.at(-1).at - store.samples.at(-2).at : 0;
  return isReady() && store.now - store.summary.at > Math.max(STALE_MS, 2 * usual);
}

function connection() {
  if (store.connection === "lost") return ["bad", "Disconnected"];
  if (!isReady()) return ["idle", "Connecting"];
  if (store.health === "stalled") return ["bad", "Stalled"];
  if (isStale()) return ["warn", "Behind"];
  return store.health === "degraded" ? ["warn", "Degraded"] : ["good", "Live"];
}

function warning() {
  const since = `What you see is from ${time(store.summary.at)}.`;
  if (store.connection === "lost") return notice("bad", `The server does not answer. ${since} Trying again.`);
  if (store.summary.stalled) return notice("bad", `The server takes nothing in: ${store.summary.stalled}`);
  return isStale() && notice("warn", `The server is busy. ${since}`);
}

/** What the views cannot show, since it does not run here. */
function shortfall() {
  const { suspended } = store.summary;
  return [
    suspended.length > 0 &&
      notice(
        "bad",
        h("strong", null, `Suspended: ${listed(suspended)}.`),
        " The nodes that are left cannot hold every query.",
      ),
    ...nodeNotices(),
  ];
}

function lock() {
  forgetToken();
  location.reload();
}

function route() {
  const [, view, name] = location.hash.split("/");
  const next = Object.hasOwn(VIEWS, view) ? view : "overview";
  if (next !== current) VIEWS[current].leave?.();
  current = next;
  VIEWS[current].enter?.(name ? decoded(name) : undefined);
  changed();
  refresh(VIEWS[current]);
}

function decoded(name) {
  try {
    return decodeURIComponent(name);
  } catch {
    return name;
  }
}

async function refresh(view) {
  if (!isReady() || refreshing.has(view)) return;
  refreshing.add(view);
  try {
    await view.refresh?.();
  } catch (error) {
    // The next poll shows a lost connection, and then this is tried again.
    if (error.status === undefined) throw error;
  } finally {
    refreshing.delete(view);
  }
}

/** The next request waits for the last answer, so a slow browser or link asks less often. */
async function keepCurrent() {
  try {
    if (store.connection !== "locked" && !document.hidden) {
      await poll();
      refresh(VIEWS[current]);
    }
  } finally {
    setTimeout(keepCurrent, isReady() ? POLL_MS : POLL_MS / 4);
  }
}

onChange(draw);
addEventListener("hashchange", route);
route();
keepCurrent();
