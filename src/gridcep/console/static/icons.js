import { h } from "./dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5z";
const PATHS = {
  overview: "M2 2h5v6H2zM9 2h5v3.5H9zM9 7.5h5V14H9zM2 10h5v4H2z",
  alerts: "M9 1.5 3 9h4.5L7 14.5 13 7H8.5z",
  alarms: "M3.5 11.5V7a4.5 4.5 0 0 1 9 0v4.5M2 11.5h12M6.5 14h3",
  requirements: "M2 2v12h12M4.5 10.5l3-3.5 2 2 4-5",
  clocks: `${RING}M8 4.5V8l2.5 1.5`,
  graph: "M1.5 2.5h4v3h-4zM1.5 10.5h4v3h-4zM10.5 6.5h4v3h-4zM5.5 4H8v8H5.5M8 8h2.5",
  network: "M6 1.5h4v3.5H6zM1.5 11h4v3.5h-4zM10.5 11h4v3.5h-4zM8 5v3M3.5 11V8h9v3",
  sensors:
    "M8 7.5v1M5.5 5a4 4 0 0 0 0 6M10.5 5a4 4 0 0 1 0 6M3.3 2.8a7 7 0 0 0 0 10.4M12.7 2.8a7 7 0 0 1 0 10.4",
  rules: "M5 4.5 1.5 8 5 11.5M11 4.5 14.5 8 11 11.5M9 3 7 13",
  why: "M7 2a5 5 0 1 0 0 10A5 5 0 0 0 7 2zM10.7 10.7 14 14",
  good: `${RING}M5.3 8.2l1.9 1.9 3.5-4`,
  warn: "M8 2 1.5 13.5h13zM8 6.5v3M8 11.5v.1",
  bad: "M5.3 1.75h5.4l3.55 3.55v5.4l-3.55 3.55H5.3L1.75 10.7V5.3zM6 6l4 4M10 6l-4 4",
  info: `${RING}M8 7.5V11M8 5v.1`,
  idle: `${RING}M5.5 8h5`,
  lock: "M3.5 7h9v7h-9zM5.5 7V4.5a2.5 2.5 0 0 1 5 0V7",
  add: "M8 3v10M3 8h10",
  less: "M3 8h10",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M4.5 3v10L13 8z",
  close: "M4 4l8 8M12 4l-8 8",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
