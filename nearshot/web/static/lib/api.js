// The HTTP client. Importing it moves the token from the URL to localStorage.

const pageUrl = new URL(location);
if (pageUrl.searchParams.has("token")) {
  // Unlike a cookie, localStorage is not shared with the other ports of this host.
  localStorage.token = pageUrl.searchParams.get("token");
  pageUrl.searchParams.delete("token");
  history.replaceState(null, "", pageUrl);
}

/**
 * @typedef {object} RequestOptions
 * @property {object | string[][]} [query] Query parameters, as `URLSearchParams` accepts them.
 * @property {object} [json] A body to send as JSON.
 * @property {BodyInit} [body] Any other body.
 * @property {AbortSignal} [signal]
 */

/**
 * Send an API request with the bearer token.
 * @param {string} method
 * @param {string} path Relative to `/api/`.
 * @param {RequestOptions} [options]
 * @returns {Promise<any>} Parsed JSON, a Blob for other content types, or null for HTTP 204.
 * @throws {Error} With the server's `detail` as its message, if the request fails.
 */
export async function sendRequest(method, path, { query, json, body, signal } = {}) {
  const headers = { Authorization: `Bearer ${localStorage.token}` };
  if (json) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(json);
  }
  const queryString = query ? `?${new URLSearchParams(query)}` : "";
  let response;
  try {
    response = await fetch(`api/${path}${queryString}`, { method, headers, body, signal });
  } catch {
    signal?.throwIfAborted();
    throw new Error("The server is not responding. Is `nearshot serve` still running?");
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  if (!response.ok) throw new Error(isJson ? (await response.json()).detail : response.statusText);
  if (response.status === 204) return null;
  return isJson ? response.json() : response.blob();
}

/** Call {@link sendRequest} with the method GET. */
export const get = (path, options) => sendRequest("GET", path, options);

/** Call {@link sendRequest} with the method POST. */
export const post = (path, options) => sendRequest("POST", path, options);
