// Calls to the admin API.

import { filled } from "./address.js";
import { token } from "./session.js";

const PATIENCE_MS = 10_000;

// Fires "rejected" when the proxy does not accept the token.
export const events = new EventTarget();

export class ApiError extends Error {}

async function call(route, options, read = (response) => response.json()) {
  let response, answer;
  try {
    response = await fetch(`api/v1/${route}`, {
      headers: { Authorization: `Bearer ${token()}` },
      cache: "no-store",
      signal: AbortSignal.timeout(PATIENCE_MS),
      ...options,
    });
    answer = await (response.ok ? read(response) : response.json());
  } catch {
    throw new ApiError("The proxy does not answer.");
  }
  if (response.status === 401) events.dispatchEvent(new Event("rejected"));
  if (!response.ok) throw Object.assign(new ApiError(answer.error), { isAnswer: true });
  return answer;
}

const withQuery = (route, query) => `${route}?${new URLSearchParams(filled(query))}`;

// `options` are those of fetch. A `signal` among them replaces the time limit.
export const get = (route, query = {}, options = {}) => call(withQuery(route, query), options);
export const post = (route, body = {}) => call(route, { method: "POST", body: JSON.stringify(body) });

// A plain link cannot carry the token, so the page fetches the file and then hands it to the browser.
export async function download(route, query, name) {
  const file = await call(withQuery(route, query), { signal: null }, (response) => response.blob());
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  URL.revokeObjectURL(link.href);
}
