// The full-screen viewer: one hit at a time, with its metadata.

import { get } from "../lib/api.js";
import {
  createElement,
  createIconButton,
  createPathLabel,
  createShortcutListener,
  setChildren,
} from "../lib/dom.js";
import { formatBytes, formatDateTime, formatDimensions, getFileName } from "../lib/format.js";
import { createThumbnail, loadImageUrl, upgradeImage } from "../lib/image_cache.js";
import { showModalDialog } from "./dialogs.js";
import { isWeakMatch } from "./grid.js";
import { createFindSimilarButton, createMarkButtons, getHitShortcuts } from "./hit_actions.js";
import { ZOOMED_IMAGE_SIDE_PX, ZoomController } from "./zoom.js";

const VIEWER_IMAGE_SIDE_PX = 2048;
const MIN_SWIPE_DISTANCE_PX = 60;
const PAGE_PREFETCH_HIT_COUNT = 5; // Load the next page when fewer hits than this remain.

let isDetailsPanelOpen = matchMedia("(width >= 820px)").matches; // Persists between viewers.

function formatRating(rating) {
  if (!rating) return "";
  return rating > 0 ? "★".repeat(rating) : "Rejected";
}

function formatScore(hit) {
  if (!hit.score) return ""; // Without a query, the score is zero.
  return hit.score.toFixed(3) + (isWeakMatch(hit) ? ", a weak match" : "");
}

/** Create a description list from a hit and its response from `GET /api/photos/{id}`. */
function createDetailsList(hit, photo) {
  const { metadata, paths } = photo;
  const pathLines = paths.map((path) => createElement("p", createPathLabel(path)));
  const valuesByLabel = {
    Taken: formatDateTime(photo.taken),
    Camera: metadata.camera,
    Picture: `${formatDimensions(metadata)} · ${metadata.format} · ${formatBytes(photo.size)}`,
    Rating: formatRating(metadata.rating),
    Keywords: metadata.keywords.join(", "),
    Place: metadata.place?.map((degrees) => degrees.toFixed(5)).join(", "),
    Score: formatScore(hit),
    Damaged: metadata.damaged && "Part of the file is missing.",
    Offline: photo.offline && "Its drive is not connected, so this is the thumbnail.",
    [paths.length > 1 ? "Files" : "File"]: pathLines,
  };
  const list = createElement("dl");
  for (const [label, value] of Object.entries(valuesByLabel)) {
    if (value) list.append(createElement("dt", label), createElement("dd.user-text", value));
  }
  return list;
}

/**
 * Open the viewer on one of a grid's hits. On closing, the last viewed tile gets the focus.
 * @param {import("./grid.js").PhotoGrid} grid
 * @param {number} initialHitIndex
 * @param {() => unknown} loadNextPage Called near the end of `grid.hits`.
 * @param {AbortSignal} viewSignal Closes the viewer.
 * @returns {Promise<void>} Resolves when the first photo has loaded.
 */
export function openViewer(grid, initialHitIndex, loadNextPage, viewSignal) {
  let hitIndex = initialHitIndex;
  let hitAbortController; // For the requests of the hit that is displayed.

  const pane = createElement("div.zoom-pane");
  const caption = createElement("span.grow");
  const markButtonContainer = createElement("span.row.mark-buttons");
  const detailsPanel = createElement("aside", { ariaLabel: "Details" });
  detailsPanel.hidden = !isDetailsPanelOpen;
  const previousButton = createIconButton(
    "chevron-left",
    "Previous (←)",
    () => showAdjacentHit(-1),
    ".nav-button.previous",
  );
  const nextButton = createIconButton(
    "chevron-right",
    "Next (→)",
    () => showAdjacentHit(1),
    ".nav-button.next",
  );
  const toolbar = createElement(
    "div.toolbar.row",
    createIconButton("back", "Close (Esc)", () => dialog.close()),
    caption,
    markButtonContainer,
    createFindSimilarButton(() => grid.hits[hitIndex]),
    createIconButton("zoom", "Zoom (Z)", () => zoom.toggle()),
    createIconButton("info", "Details (I)", toggleDetailsPanel),
  );
  const imageArea = createElement("div.image-area", pane, toolbar, previousButton, nextButton);
  const dialogProperties = { ariaLabel: "Photo", tabIndex: -1 };
  const dialog = createElement("dialog.viewer", dialogProperties, imageArea, detailsPanel);
  const zoom = new ZoomController(imageArea, () => {
    const photoId = grid.hits[hitIndex].id;
    upgradeImage(pane.firstChild, photoId, ZOOMED_IMAGE_SIDE_PX, hitAbortController.signal);
  });

  function toggleDetailsPanel() {
    isDetailsPanelOpen = detailsPanel.hidden;
    detailsPanel.hidden = !isDetailsPanelOpen;
  }

  async function showAdjacentHit(direction) {
    if (!grid.hits[hitIndex + direction]) return;
    hitIndex += direction;
    await renderCurrentHit(direction);
  }

  /** Render `grid.hits[hitIndex]`, then prefetch its neighbor in `direction` (-1 or 1). */
  async function renderCurrentHit(direction) {
    hitAbortController?.abort();
    hitAbortController = new AbortController();
    const { signal } = hitAbortController;
    const hit = grid.hits[hitIndex];
    const fileName = getFileName(hit.path);
    const image = createThumbnail(hit.id, fileName);
    zoom.reset();
    setChildren(pane, image);
    setChildren(caption, fileName);
    setChildren(markButtonContainer, createMarkButtons(hit));
    previousButton.disabled = hitIndex === 0;
    nextButton.disabled = hitIndex === grid.hits.length - 1;
    // If the focused button was replaced or disabled, the dialog would no longer get key events.
    if (!dialog.querySelector(":focus:enabled")) dialog.focus();
    if (grid.hits.length - hitIndex < PAGE_PREFETCH_HIT_COUNT) loadNextPage();

    await Promise.all([
      upgradeImage(image, hit.id, VIEWER_IMAGE_SIDE_PX, signal),
      renderDetails(hit, signal),
    ]);
    const adjacentHit = grid.hits[hitIndex + direction];
    if (adjacentHit) await loadImageUrl(adjacentHit.id, VIEWER_IMAGE_SIDE_PX, signal);
  }

  async function renderDetails(hit, signal) {
    const photo = await get(`photos/${hit.id}`, { signal });
    const title = createElement("h2.user-text", getFileName(hit.path));
    setChildren(detailsPanel, title, createDetailsList(hit, photo));
  }

  pane.addEventListener("pointerdown", (downEvent) => {
    pane.onpointerup = (upEvent) => {
      const leftwardDistance = downEvent.x - upEvent.x;
      if (!zoom.isZoomed && Math.abs(leftwardDistance) > MIN_SWIPE_DISTANCE_PX) {
        showAdjacentHit(Math.sign(leftwardDistance));
      }
    };
  });
  dialog.onkeydown = createShortcutListener({
    ...zoom.getShortcuts(showAdjacentHit),
    ...getHitShortcuts(toolbar),
    i: toggleDetailsPanel,
  });
  dialog.onclose = () => {
    hitAbortController.abort();
    grid.focusTile(hitIndex);
  };
  viewSignal.addEventListener("abort", () => dialog.close());
  showModalDialog(dialog);
  dialog.focus();
  return renderCurrentHit(1);
}
