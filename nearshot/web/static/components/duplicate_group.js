// The files of one duplicate group, as side-by-side cards that zoom together.

import { createElement, createIcon, createPathLabel, setChildren } from "../lib/dom.js";
import {
  formatBytes,
  formatCount,
  formatDimensions,
  getFileName,
  getParentDirectory,
} from "../lib/format.js";
import { createThumbnail, upgradeImage } from "../lib/image_cache.js";
import { ZOOMED_IMAGE_SIDE_PX, ZoomController } from "./zoom.js";

const CARD_IMAGE_SIDE_PX = 1280;
const CARDS_PER_PAGE = 9; // The keys 1 to 9 select the cards of the first page.

const DUPLICATE_KINDS = {
  identical: { label: "Identical", relation: "The same bytes as" },
  copy: { label: "Copy", relation: "The same picture as" },
  edit: { label: "Edit", relation: "Made from the same shot as" },
  similar: { label: "Similar", relation: "Another shot like" },
};

/**
 * @typedef {object} ReviewGroup
 * @property {string} keeperReason Why the first file is the one to keep.
 * @property {object[]} files The schema `Member` of /openapi.json, plus `isSelected`, and the
 *   `skipReason` of a file that bulk removal skips.
 */

/** Shows a group in `element`. Its checkboxes write each file's `isSelected`. */
export class DuplicateGroupCards {
  element = createElement("ul.duplicate-group");
  /** The button that trashes the selection. The caller places it. */
  trashButton;
  #group;
  #onMarkDifferent;
  #zoom;
  #abortController = new AbortController();
  /** @type {{file: object, image: HTMLImageElement, checkbox: HTMLInputElement}[]} */
  #cards = [];

  /**
   * @param {ReviewGroup} group
   * @param {object} callbacks
   * @param {(files: object[]) => unknown} callbacks.onMarkDifferent For "Not a duplicate".
   * @param {() => unknown} callbacks.onTrashSelected For `trashButton`.
   */
  constructor(group, { onMarkDifferent, onTrashSelected }) {
    this.#group = group;
    this.#onMarkDifferent = onMarkDifferent;
    this.trashButton = createElement("button.danger", { onclick: onTrashSelected });
    const onZoomIn = () => this.#upgradeImages(this.#cards, ZOOMED_IMAGE_SIDE_PX);
    this.#zoom = new ZoomController(this.element, onZoomIn);
    this.#appendNextPage();
    this.#updateTrashButton();
  }

  /**
   * Return the keyboard shortcuts for selecting and zooming.
   * @param {(direction: -1 | 1) => unknown} onNavigate For the arrow keys, when not zoomed in.
   * @returns {Record<string, Function>} Handlers by key, for `createShortcutListener`.
   */
  getShortcuts(onNavigate) {
    const handlersByKey = this.#zoom.getShortcuts(onNavigate);
    for (const [index, { checkbox }] of this.#cards.slice(0, CARDS_PER_PAGE).entries()) {
      handlersByKey[index + 1] = () => checkbox.click();
    }
    return handlersByKey;
  }

  /** Abort the image requests that are still pending. */
  abortRequests() {
    this.#abortController.abort();
  }

  #upgradeImages(cards, maxSide) {
    for (const { file, image } of cards) {
      upgradeImage(image, file.photo_id, maxSide, this.#abortController.signal);
    }
  }

  #updateTrashButton() {
    const selectedCount = this.#group.files.filter((file) => file.isSelected).length;
    const label = selectedCount > 0 ? `Trash ${formatCount(selectedCount, "file")}` : "Trash";
    setChildren(this.trashButton, createIcon("trash"), label);
    // At least one file of the group must remain.
    this.trashButton.disabled = selectedCount === 0 || selectedCount === this.#group.files.length;
  }

  #appendNextPage() {
    const startIndex = this.#cards.length;
    for (const file of this.#group.files.slice(startIndex, startIndex + CARDS_PER_PAGE)) {
      this.#appendCard(file);
    }
    this.#upgradeImages(this.#cards.slice(startIndex), CARD_IMAGE_SIDE_PX);

    const remainingCount = this.#group.files.length - this.#cards.length;
    if (remainingCount === 0) return;
    const showMoreItem = createElement("li.show-more");
    const showMore = () => {
      showMoreItem.remove();
      this.#appendNextPage();
    };
    showMoreItem.append(createElement("button", { onclick: showMore }, `${remainingCount} more`));
    this.element.append(showMoreItem);
  }

  #appendCard(file) {
    const fileName = getFileName(file.path);
    const image = createThumbnail(file.photo_id, fileName);
    const checkbox = createElement("input", {
      type: "checkbox",
      checked: file.isSelected,
      ariaLabel: `Trash ${fileName}`,
      onchange: () => {
        file.isSelected = checkbox.checked;
        this.#updateTrashButton();
      },
    });
    this.#cards.push({ file, image, checkbox });

    const cardNumber = this.#cards.length;
    const shortcutHint = cardNumber <= CARDS_PER_PAGE && createElement("kbd", String(cardNumber));
    const canMarkDifferent = file.kind && file.kind !== "identical";
    const markDifferent = () => this.#onMarkDifferent([file]);
    const actions = createElement(
      "div.row.file-actions",
      createElement("label.row.grow", checkbox, "Trash", shortcutHint),
      canMarkDifferent && createElement("button", { onclick: markDifferent }, "Not a duplicate"),
    );
    const pane = createElement("div.zoom-pane", image);
    this.element.append(createElement("li.file-card", pane, this.#createDetails(file), actions));
  }

  #createDetails(file) {
    let badge, explanation;
    if (file.kind) {
      const { label, relation } = DUPLICATE_KINDS[file.kind];
      badge = createElement("span.badge", label);
      explanation = `${relation} ${getFileName(file.of)}`;
    } else {
      badge = createElement("span.badge.success", "Keeper");
      explanation = `Why: ${this.#group.keeperReason}`;
    }
    const sizeText = `${formatDimensions(file)} · ${formatBytes(file.size)}`;
    return createElement(
      "div.file-details",
      createElement("div.row", createElement("h3.user-text.grow", getFileName(file.path)), badge),
      createElement("p.user-text", explanation),
      createElement("p.muted", sizeText, file.offline && " · offline"),
      createElement("p.muted", createPathLabel(getParentDirectory(file.path))),
      file.skipReason && createElement("p.warning.user-text", `Not selected: ${file.skipReason}`),
    );
  }
}
