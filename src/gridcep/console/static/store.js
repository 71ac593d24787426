// What the page knows of the server. It asks once a second, and only for what is new.

import { forgetToken, get, hasToken } from "./api.js";
import { setZone } from "./format.js";

const KEPT_SAMPLES = 900;
const KEPT_RESULTS = 100;
const PATIENCE_MS = 8_000;

const blank = () => ({
  run: null,
  edition: null,
  health: null,
  now: 0,
  program: null,
  // The program's streams by name.
  streams: new Map(),
  summary: null,
  samples: [],
  // By query, its latest results, oldest first.
  results: new Map(),
  serial: 0,
});

/** `connection` is "connecting", "live", "lost" or "locked". */
export const store = { connection: "connecting", refused: false, ...blank() };

let draw = () => {};
let scheduled = false;
let polling = null;

export function onChange(callback) {
  draw = callback;
}

export function changed() {
  if (scheduled) return;
  scheduled = true;
  queueMicrotask(() => {
    scheduled = false;
    draw();
  });
}

/** Changes a view's own state. */
export function set(state, changes) {
  Object.assign(state, changes);
  changed();
}

export function poll() {
  polling ??= pollOnce().finally(() => {
    polling = null;
    changed();
  });
  return polling;
}

/** After a change of the rules, which the next sample would only show a second later. */
export async function loadProgram() {
  const program = await get("console/program");
  const streams = new Map(program.streams.map((stream) => [stream.name, stream]));
  for (const name of store.results.keys()) if (!streams.has(name)) store.results.delete(name);
  setZone(program.timezone);
  set(store, { program, streams });
}

export const queries = () => store.program.streams.filter((stream) => stream.kind === "query");

/** A stream's counts since the start, and under `now` its rates. */
export function figures(name) {
  const { streams } = store.summary;
  return Object.hasOwn(streams, name) ? streams[name] : { events: 0, queued: 0, memory: 0, shed: 0, now: {} };
}

async function pollOnce() {
  try {
    const pulse = await get(
      `console/pulse?sample=${store.samples.at(-1)?.number ?? 0}&result=${store.serial}`,
      PATIENCE_MS,
    );
    if (store.run !== null && pulse.run !== store.run) {
      // The server has started again, and counts from the beginning.
      Object.assign(store, blank());
      return await pollOnce();
    }
    if (pulse.edition !== store.edition) await loadProgram();
    absorb(pulse);
  } catch (error) {
    if (error.status === undefined) throw error;
    if (error.status !== 401) return set(store, { connection: "lost" });
    Object.assign(store, blank(), { connection: "locked", refused: hasToken() });
    forgetToken();
  }
}

function absorb({ run, now, health, edition, summary, samples, results }) {
  Object.assign(store, { run, now, health, edition, summary, connection: "live" });
  store.samples = [...store.samples, ...samples].slice(-KEPT_SAMPLES);
  for (const result of results) {
    store.results.set(
      result.query,
      [...(store.results.get(result.query) ?? []), result].slice(-KEPT_RESULTS),
    );
    store.serial = Math.max(store.serial, result.serial);
  }
}
