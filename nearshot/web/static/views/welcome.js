// The view of an empty library, which explains how to index photos.

import { get, post } from "../lib/api.js";
import { createElement, createEmptyState, createIcon, setChildren } from "../lib/dom.js";
import { sleep } from "../lib/jobs.js";
import { navigate } from "../lib/router.js";

const PHOTO_POLL_INTERVAL_MS = 1500;

async function indexSuggestedDirectory() {
  await post("index", { json: { suggested: true } });
  navigate({ view: "library" });
}

async function waitForFirstPhoto(signal) {
  while (true) {
    await sleep(PHOTO_POLL_INTERVAL_MS);
    const { hits } = await get("recent", { query: { limit: 1 }, signal });
    if (hits.length > 0) return;
  }
}

/**
 * Render the instructions, and navigate to the photos view once the library has a photo.
 * @param {Element} container
 * @param {AbortSignal} signal Aborts when the user leaves the view.
 */
export async function renderWelcomeView(container, signal) {
  const { suggested: suggestedDirectory } = await get("settings", { signal });
  const indexButton =
    suggestedDirectory &&
    createElement(
      "button.primary.user-text",
      { onclick: indexSuggestedDirectory },
      createIcon("folder"),
      `Index ${suggestedDirectory}`,
    );
  const hint = indexButton ? "Or index any folder in a terminal:" : "Run this in a terminal:";
  const emptyState = createEmptyState(
    "image",
    "There are no photos yet",
    createElement("p", "Add a folder. nearshot only reads it, and nothing leaves your machine."),
    indexButton,
    createElement("p", hint),
    createElement("code", "nearshot index DIR"),
    createElement("p", "Photos appear here as they are indexed."),
  );
  setChildren(container, emptyState);
  await waitForFirstPhoto(signal);
  navigate({});
}
