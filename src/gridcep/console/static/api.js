// Requests to the server. The token lasts as long as the tab.

const TOKEN = "gridcep-token";
const PATIENCE_MS = 40_000;

class Refusal extends Error {
  constructor(status, body) {
    super(body?.message ?? body?.error ?? `The server answered with status ${status}.`);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** Paths are relative, so that a proxy may serve the console under a prefix. */
export async function request(method, path, body, patience = PATIENCE_MS) {
  const headers = body === undefined ? {} : { "Content-Type": "application/json" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  let response, text;
  try {
    const signal = AbortSignal.timeout(patience);
    response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
    text = await response.text();
  } catch {
    throw new Refusal(0, { error: "The server does not answer." });
  }
  const content = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exactly) : null;
  if (!response.ok) throw new Refusal(response.status, content);
  return content;
}

export const get = (path, patience) => request("GET", path, undefined, patience);

/** A long serial number would lose its last digits as a JavaScript number. */
function exactly(_, value, context) {
  return Math.abs(value) > Number.MAX_SAFE_INTEGER && /^-?\d+$/.test(context?.source)
    ? context.source
    : value;
}
