// The buttons that act on a search hit, shared by the grid and the viewer.
// A hit object has the schema `Hit` of /openapi.json.

import { sendRequest } from "../lib/api.js";
import { createIconButton } from "../lib/dom.js";
import { getUrlParams, reloadView, updateSearchParams } from "../lib/router.js";
import { showToast } from "./dialogs.js";

const MARK_BUTTONS = [
  { isRight: true, iconName: "thumb-up", label: "Right (Y)", classSelector: ".mark-right" },
  { isRight: false, iconName: "thumb-down", label: "Wrong (N)", classSelector: ".mark-wrong" },
];

/**
 * Create the button that replaces the query with a photo.
 * @param {() => object} getHit Returns the hit to search by, at the time of the click.
 * @returns {HTMLButtonElement}
 */
export function createFindSimilarButton(getHit) {
  const findSimilar = () => updateSearchParams({ like: getHit().id, q: "", upload: "", sort: "" });
  return createIconButton("image", "More like this (M)", findSimilar, ".find-similar");
}

/** Set or remove a mark for the current query text. The grid is reordered only on request. */
async function toggleMark(hit, isRight) {
  const markKey = { text: getUrlParams().get("q"), photo: hit.id };
  const shouldRemove = hit.mark === isRight;
  if (shouldRemove) await sendRequest("DELETE", "marks", { query: markKey });
  else await sendRequest("PUT", "marks", { json: { ...markKey, right: isRight } });
  hit.mark = shouldRemove ? null : isRight;
  // The grid and the viewer each have buttons for this photo.
  for (const button of document.querySelectorAll(`[data-marked-photo-id="${hit.id}"]`)) {
    button.ariaPressed = hit.mark === button.classList.contains("mark-right");
  }
  if (document.querySelector(".viewer")) return;
  const message = shouldRemove ? "Mark removed." : `Marked ${isRight ? "right" : "wrong"}.`;
  showToast(message, { label: "Update results", onClick: reloadView });
}

/**
 * Create the toggle buttons that mark `hit` as right or wrong for the current query text.
 * @param {object} hit
 * @returns {HTMLButtonElement[]} Empty if the query has no text, or the server is read-only.
 */
export function createMarkButtons(hit) {
  const queryText = getUrlParams().get("q")?.trim();
  if (!queryText || document.body.classList.contains("read-only")) return [];
  return MARK_BUTTONS.map(({ isRight, iconName, label, classSelector }) => {
    const button = createIconButton(iconName, label, () => toggleMark(hit, isRight), classSelector);
    button.dataset.markedPhotoId = hit.id;
    button.ariaPressed = hit.mark === isRight;
    return button;
  });
}

/**
 * Return the keyboard shortcuts that click the hit buttons inside `container`.
 * @param {Element} container
 * @returns {Record<string, Function>} Handlers by key, for `createShortcutListener`.
 */
export function getHitShortcuts(container) {
  const clickButton = (selector) => container.querySelector(selector)?.click();
  return {
    y: () => clickButton(".mark-right"),
    n: () => clickButton(".mark-wrong"),
    m: () => clickButton(".find-similar"),
  };
}
