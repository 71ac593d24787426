// Numbers and times for people. Times are in the server's zone, as they are in results.

const ISO_TIMES = /\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)/g;
const ISO_TIME = new RegExp(`^${ISO_TIMES.source}$`);
const TIME = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
let clocks;

export function setZone(timeZone) {
  const format = (options) => new Intl.DateTimeFormat("sv", { timeZone, ...options });
  try {
    clocks = {
      zone: timeZone,
      time: format(TIME),
      exact: format({ ...TIME, fractionalSecondDigits: 3 }),
      day: format(),
    };
  } catch {
    setZone("UTC");
  }
}
setZone("UTC");

export const zone = () => clocks.zone;
export const count = (number) => whole.format(number ?? 0);
export const figure = (number) =>
  (number >= 100_000 ? compact : number >= 1000 ? whole : rounded).format(tidy(number));
export const tenths = (number) => figure(Math.round(10 * number) / 10);
export const rate = (number) => `${tenths(number)}/s`;
export const slowRate = (number) =>
  number > 0 && number < 1 ? `${Math.max(1, Math.round(60 * number))}/min` : rate(number);
export const bandwidth = (bps) =>
  bps >= 1e6 ? `${figure(bps / 1e6)} Mbit/s` : `${figure(bps / 1000)} kbit/s`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const listed = (names, most = 8) =>
  names.slice(0, most).join(", ") + (names.length > most ? ` and ${count(names.length - most)} more` : "");

/** Takes milliseconds or ISO text. The date is left out if it is today's. */
export function time(moment, exact = false) {
  const date = new Date(moment);
  if (moment == null || Number.isNaN(date.getTime())) return String(moment ?? "");
  const day = clocks.day.format(date);
  const text = (exact ? clocks.exact : clocks.time).format(date).replace(",", ".");
  return day === clocks.day.format(Date.now()) ? text : `${day} ${text}`;
}

/** A sentence from the server, with its times written as the page writes them. */
export const prose = (text) => text.replace(ISO_TIMES, (moment) => time(moment, moment.includes(".")));

export const isMoment = (content, moment) =>
  ISO_TIME.test(content) && Date.parse(content) === Date.parse(moment);

export function duration(ms) {
  if (ms < 1000) return `${figure(ms)} ms`;
  if (ms < 60_000) return `${figure(ms / 1000)} s`;
  return age(ms);
}

/** In whole units. */
export function age(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  if (seconds < 86_400) return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
  return `${Math.floor(seconds / 86_400)} d ${Math.floor(seconds / 3600) % 24} h`;
}

/** A value of an event, in full. */
export function value(content) {
  if (content === null) return "NULL";
  return typeof content === "object" ? JSON.stringify(content) : String(content);
}

/** A value of an event, for a line in a list. */
export function brief(content) {
  if (typeof content === "number" && !Number.isInteger(content))
    return String(Number(content.toPrecision(6)));
  if (Array.isArray(content) && content.length)
    return content.slice(0, 20).map(brief).join(", ") + (content.length > 20 ? ", …" : "");
  return ISO_TIME.test(content) ? time(content) : value(content).slice(0, 200);
}

function tidy(number) {
  return number >= 1000 ? Math.round(number) : (number ?? 0);
}
