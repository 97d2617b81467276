// Entry point: loads the settings, then renders the view that the URL selects.

import { get } from "./lib/api.js"; // Must be first: it removes the token from the URL.
import { showToast } from "./components/dialogs.js";
import {
  initSearchBar,
  setDirectoryOptions,
  syncSearchBarWithUrl,
} from "./components/search_bar.js";
import { createElement, createEmptyState, setChildren } from "./lib/dom.js";
import { getUrlParams, navigate } from "./lib/router.js";
import { renderPhotosView } from "./views/photos.js";

/**
 * Lazy loaders of each view's render function, by the value of the URL parameter `view`.
 * A render function takes the container element and an AbortSignal that ends all its work.
 */
const VIEW_LOADERS = new Map([
  ["photos", async () => renderPhotosView],
  ["duplicates", async () => (await import("./views/duplicates.js")).renderDuplicatesView],
  ["teach", async () => (await import("./views/training.js")).renderTrainingView],
  ["library", async () => (await import("./views/library.js")).renderLibraryView],
]);

const viewContainer = document.querySelector("main");
let viewAbortController = new AbortController();

function renderError(error) {
  const message = createElement("p", { role: "alert" }, error.message);
  setChildren(viewContainer, createEmptyState("info", "Something went wrong", message));
}

async function renderCurrentView() {
  viewAbortController.abort();
  viewAbortController = new AbortController();
  const { signal } = viewAbortController;

  const params = getUrlParams();
  const viewName = VIEW_LOADERS.has(params.get("view")) ? params.get("view") : "photos";
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.dataset.view === viewName ? "page" : null;
  }
  document.title = params.get("q") ? `${params.get("q")} · nearshot` : "nearshot";
  syncSearchBarWithUrl();
  scrollTo(0, 0);
  try {
    const renderView = await VIEW_LOADERS.get(viewName)();
    if (!signal.aborted) await renderView(viewContainer, signal);
  } catch (error) {
    if (!signal.aborted) renderError(error);
  }
}

// Event handlers do not catch errors, so that all of them are reported here.
addEventListener("unhandledrejection", (event) => {
  if (event.reason.name === "AbortError") event.preventDefault();
  else showToast(event.reason.message);
});

// Links between views navigate without a page load, unless a modifier key opens a new tab.
addEventListener("click", (event) => {
  const link = event.target.closest("a[data-view]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigate(link.search);
});

try {
  const settings = await get("settings");
  document.body.classList.toggle("read-only", settings.read_only);
  setDirectoryOptions(settings.folders);
  initSearchBar(settings.upload_bytes);
  addEventListener("popstate", renderCurrentView);
  renderCurrentView();
} catch (error) {
  renderError(error);
}
