// Tries a draft on files that the user chooses. The running rules never see them.

import { request } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { button, field, muted, notice, panel, values } from "./parts.js";
import { set } from "./store.js";
import { evidenceRows, timeline } from "./timeline.js";

const LARGEST_REQUEST = 2 ** 20;
// By input, the chosen file. An outcome belongs to the text `sql`.
const view = { files: new Map(), busy: false, sql: null, outcome: null, failure: null };

/** `inputs` are those that the draft reads, and `ready` says that it has no fault. */
export function trialPanel(sql, inputs, ready) {
  const chosen = inputs.filter((name) => view.files.has(name));
  const aside = button(view.busy ? "Running…" : "Run trial", () => run(sql, chosen), {
    symbol: "play",
    disabled: view.busy || !ready || !chosen.length,
  });
  return panel(
    { title: "Trial on a sample", aside },
    h(
      "div.padded.stack",
      null,
      h(
        "p.muted",
        null,
        inputs.length
          ? "Choose a CSV or JSON file for each input; one without a file is empty. The running rules are not touched."
          : "Once the text holds a valid query, you can try it on files of your own.",
      ),
      inputs.length > 0 && h("div.fields", null, inputs.map(chooser)),
      view.sql === sql && view.failure && notice("bad", view.failure),
      view.sql === sql && view.outcome && outcome(view.outcome),
    ),
  );
}

function chooser(name) {
  const onchange = ({ target }) => {
    if (target.files.length) view.files.set(name, target.files[0]);
    set(view, { outcome: null, failure: null });
    // So that the same file can be chosen again once it has been edited.
    target.value = "";
  };
  const file = view.files.get(name);
  return field(
    name,
    h(
      "span.chooser",
      null,
      h("input", { type: "file", "aria-label": `Sample of ${name}`, onchange }),
      file ? `${file.name} · ${count(Math.ceil(file.size / 1000))} kB` : muted("Choose a file…"),
    ),
  );
}

async function run(sql, inputs) {
  set(view, { busy: true, sql, outcome: null, failure: null });
  try {
    const files = inputs.map((name) => view.files.get(name));
    if (files.reduce((sum, file) => sum + file.size, 0) > LARGEST_REQUEST)
      throw new Error("The samples may have 1 MiB together.");
    const contents = await Promise.all(files.map((file) => file.arrayBuffer()));
    set(view, { outcome: await request("POST", "console/trial", { sql, ...packed(inputs, contents) }) });
  } catch (error) {
    set(view, { failure: error.message });
  }
  set(view, { busy: false });
}

/** UTF-8 goes as text, which is shorter. Any other encoding is for the server to make out. */
function packed(inputs, contents) {
  const [samples, files] = [[], []];
  inputs.forEach((name, index) => {
    const bytes = new Uint8Array(contents[index]);
    try {
      samples.push([name, new TextDecoder("utf-8", { fatal: true }).decode(bytes)]);
    } catch {
      files.push([name, btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""))]);
    }
  });
  return { samples: Object.fromEntries(samples), files: Object.fromEntries(files) };
}

function outcome({ accepted, rejected, rejects, results }) {
  const found = Object.values(results).reduce((sum, each) => sum + each.count, 0);
  return [
    notice(found ? "good" : "info", `${plural(found, "result")} from ${plural(accepted, "event")}.`),
    rejected > 0 &&
      notice(
        "warn",
        `${plural(rejected, "row")} rejected.`,
        rejects.map((each) => h("div", null, `${each.stream}, line ${each.line}: ${each.cause}`)),
      ),
    Object.entries(results).map(
      ([name, { count: all, first }]) =>
        all > 0 &&
        h(
          "div.trial-results",
          null,
          h("h3", null, name, all > first.length && muted(` the first ${first.length} of ${count(all)}`)),
          first.map(({ result, evidence }) =>
            h("details", null, h("summary", null, values(result)), timeline(evidenceRows(evidence))),
          ),
        ),
    ),
  ];
}
