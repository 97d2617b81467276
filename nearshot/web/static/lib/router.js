// Client-side routing. The URL holds the view and the query, so Back, reload and bookmarks work.

/** Return a copy of the current URL's query parameters. */
export const getUrlParams = () => new URLSearchParams(location.search);

/**
 * Replace all query parameters, and dispatch `popstate` so that the view is rendered again.
 * @param {URLSearchParams | object | string} params Parameters with empty values are dropped.
 * @param {{replace?: boolean}} [options] `replace` overwrites the current history entry.
 */
export function navigate(params, { replace = false } = {}) {
  const nonEmptyEntries = [...new URLSearchParams(params)].filter(([, value]) => value);
  const nextParams = new URLSearchParams(nonEmptyEntries);
  const url = nextParams.size > 0 ? `?${nextParams}` : "./";
  const isUnchanged = String(nextParams) === String(getUrlParams());
  if (replace || isUnchanged) history.replaceState(null, "", url);
  else history.pushState(null, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Render the current view again, without adding a history entry. */
export const reloadView = () => navigate(getUrlParams());

/**
 * Navigate to the photos view with some search parameters changed. From another view, the search
 * starts empty.
 * @param {Record<string, string | number>} changedParams An empty string removes the parameter.
 * @param {{replace?: boolean}} [options] As for {@link navigate}.
 */
export function updateSearchParams(changedParams, options) {
  const params = getUrlParams().has("view") ? new URLSearchParams() : getUrlParams();
  for (const [name, value] of Object.entries(changedParams)) params.set(name, value);
  navigate(params, options);
}
