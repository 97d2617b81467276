// The photos view: the hits of the query in the URL, or the newest photos if there is no query.

import { isWeakMatch, PhotoGrid } from "../components/grid.js";
import { getCurrentUpload } from "../components/search_bar.js";
import { get, post } from "../lib/api.js";
import { createElement, createEmptyState, setChildren } from "../lib/dom.js";
import { formatCount } from "../lib/format.js";
import { getUrlParams, updateSearchParams } from "../lib/router.js";

const HITS_PER_PAGE = 80;
const DATE_SORTED_HIT_COUNT = 500; // The server sorts by date within a page, so there is only one.
const MAX_SEARCH_OFFSET = 2000; // The limit of `GET /api/search`.
const FILTER_PARAMS = ["after", "before", "camera", "folder"];
const SEARCH_PARAMS = ["q", "like", "not", "sort", ...FILTER_PARAMS];

/** Return the `[name, value]` entries of the URL parameters in `names` that are not blank. */
function pickUrlParams(names) {
  return [...getUrlParams()].filter(([name, value]) => names.includes(name) && value.trim());
}

function hasQuery() {
  return pickUrlParams(["q", "like"]).length > 0 || getCurrentUpload() !== undefined;
}

function fetchHitPage(offset, limit, signal) {
  const pageParams = Object.entries({ offset, limit });
  if (!hasQuery()) {
    return get("recent", { query: [...pickUrlParams(FILTER_PARAMS), ...pageParams], signal });
  }
  const query = [...pickUrlParams(SEARCH_PARAMS), ...pageParams];
  const upload = getCurrentUpload();
  if (!upload) return get("search", { query, signal });
  const body = new FormData();
  body.append("photo", upload.file);
  return post("search", { query, body, signal });
}

function summarizeHits(hits, mayHaveMoreHits) {
  if (hits[0].match === null) return "The closest photos"; // There is no match threshold.
  const matchCount = hits.filter((hit) => !isWeakMatch(hit)).length;
  if (matchCount === 0) return "Nothing matches well";
  const isLowerBound = mayHaveMoreHits && matchCount === hits.length;
  return (isLowerBound ? "At least " : "") + formatCount(matchCount, "photo");
}

function createSortSelect() {
  const currentSort = getUrlParams().get("sort");
  const createOption = (value, label) =>
    createElement("option", { value, selected: value === currentSort }, label);
  return createElement(
    "select",
    { ariaLabel: "Order", onchange: ({ target }) => updateSearchParams({ sort: target.value }) },
    createOption("", "Best first"),
    createOption("date", "Newest first"),
  );
}

/**
 * Render the photo grid with infinite scrolling, or a message if there are no hits.
 * @param {Element} container
 * @param {AbortSignal} signal Aborts when the user leaves the view or changes the query.
 */
export async function renderPhotosView(container, signal) {
  const isSearch = hasQuery();
  const isSortedByDate = isSearch && getUrlParams().get("sort") === "date";
  const pageSize = isSortedByDate ? DATE_SORTED_HIT_COUNT : HITS_PER_PAGE;
  let offset = 0;
  let hasNextPage = true;
  let isLoading = false;

  const grid = new PhotoGrid({ groupByMonth: isSortedByDate || !isSearch, onOpen: openHit });
  const summaryLabel = createElement("p.grow.muted", { role: "status" });
  const scrollSentinel = createElement("div.scroll-sentinel");
  const sentinelObserver = new IntersectionObserver(
    (entries) => {
      if (entries.at(-1).isIntersecting) loadNextPage();
    },
    { rootMargin: "800px" },
  );
  signal.addEventListener("abort", () => sentinelObserver.disconnect());

  async function openHit(hitIndex) {
    const { openViewer } = await import("../components/viewer.js");
    await openViewer(grid, hitIndex, loadNextPage, signal);
  }

  async function loadNextPage() {
    if (!hasNextPage || isLoading) return;
    isLoading = true;
    let page;
    try {
      page = await fetchHitPage(offset, pageSize, signal);
    } finally {
      isLoading = false;
    }
    offset += pageSize;
    const isFullPage = page.hits.length === pageSize;
    const canPaginate = !isSearch || (!isSortedByDate && offset < MAX_SEARCH_OFFSET);
    hasNextPage = isFullPage && canPaginate;
    grid.appendHits(page.hits);
    if (grid.hits.length > 0) {
      const summary = summarizeHits(grid.hits, isFullPage);
      setChildren(summaryLabel, [summary, ...page.notices].join(" · "));
    }
    // Observing again triggers the callback even if the sentinel never left the viewport.
    sentinelObserver.unobserve(scrollSentinel);
    if (hasNextPage) sentinelObserver.observe(scrollSentinel);
  }

  await loadNextPage();
  if (grid.hits.length > 0) {
    const header = isSearch && createElement("div.summary.row", summaryLabel, createSortSelect());
    setChildren(container, header, grid.element, scrollSentinel);
  } else if (pickUrlParams(FILTER_PARAMS).length > 0) {
    const hint = createElement("p", "Try a wider range.");
    setChildren(container, createEmptyState("filter", "No photos match these filters", hint));
  } else if (isSearch) {
    setChildren(container, createEmptyState("search", "There is no other photo to show"));
  } else {
    const { renderWelcomeView } = await import("./welcome.js");
    await renderWelcomeView(container, signal);
  }
}
