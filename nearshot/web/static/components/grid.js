// A justified grid of search hits, in sections by month or by match strength.

import { createElement, createShortcutListener } from "../lib/dom.js";
import { formatMonth, getFileName } from "../lib/format.js";
import { createThumbnail } from "../lib/image_cache.js";
import { clamp } from "../lib/math.js";
import { createFindSimilarButton, createMarkButtons, getHitShortcuts } from "./hit_actions.js";

// A photo outside this range of width / height is center-cropped.
const MIN_TILE_ASPECT_RATIO = 0.56;
const MAX_TILE_ASPECT_RATIO = 2.6;

/** Return whether `hit` is below the match threshold. `match` is null if there is no threshold. */
export const isWeakMatch = (hit) => hit.match === false;

/** Shows hits in `element`, and grows as pages are appended. */
export class PhotoGrid {
  element = createElement("div.results");
  /** The hits in display order, with the schema `Hit` of /openapi.json. */
  hits = [];
  #groupByMonth;
  #onOpen;
  #buttonsByPhotoId = new Map();
  /** @type {{title: string, tileList: HTMLElement} | undefined} */
  #lastSection;

  /**
   * @param {object} options
   * @param {boolean} options.groupByMonth Start a section for each month of capture.
   * @param {(hitIndex: number) => unknown} options.onOpen Called when a tile is clicked.
   */
  constructor({ groupByMonth, onOpen }) {
    this.#groupByMonth = groupByMonth;
    this.#onOpen = onOpen;
    const onKeyDown = createShortcutListener({
      ArrowLeft: () => this.#moveFocus(-1),
      ArrowRight: () => this.#moveFocus(1),
    });
    this.element.addEventListener("keydown", onKeyDown);
  }

  /**
   * Append a page of hits, with its weak matches last.
   * @param {object[]} hits
   */
  appendHits(hits) {
    const strongMatches = hits.filter((hit) => !isWeakMatch(hit));
    for (const hit of [...strongMatches, ...hits.filter(isWeakMatch)]) {
      // Pages can overlap if the ranking changed between two requests.
      if (this.#buttonsByPhotoId.has(hit.id)) continue;
      const title = this.#getSectionTitle(hit);
      if (title !== this.#lastSection?.title) this.#appendSection(title, isWeakMatch(hit));
      this.#lastSection.tileList.append(this.#createTile(hit, this.hits.length));
      this.hits.push(hit);
    }
  }

  /** Focus the tile of `hits[hitIndex]`, if it exists. */
  focusTile(hitIndex) {
    this.#buttonsByPhotoId.get(this.hits[hitIndex]?.id)?.focus();
  }

  #moveFocus(direction) {
    const focusedTile = document.activeElement.closest(".tile");
    this.focusTile(Number(focusedTile.dataset.hitIndex) + direction);
  }

  #getSectionTitle(hit) {
    if (isWeakMatch(hit)) return "Weaker matches";
    return this.#groupByMonth ? formatMonth(hit.taken) : "";
  }

  #appendSection(title, hasWeakMatches) {
    if (title) {
      const hint = hasWeakMatches && createElement("span.muted", "Probably not what you asked for");
      this.element.append(createElement("h2", title, hint));
    }
    const tileList = createElement(hasWeakMatches ? "ul.grid.weak-matches" : "ul.grid");
    this.element.append(tileList);
    this.#lastSection = { title, tileList };
  }

  #createTile(hit, hitIndex) {
    const openButton = createElement(
      "button",
      { ariaLabel: getFileName(hit.path), onclick: () => this.#onOpen(hitIndex) },
      createThumbnail(hit.id),
    );
    const tile = createElement(
      "li.tile",
      openButton,
      hit.offline && createElement("span.badge", "Offline"),
      createElement("div.actions", createMarkButtons(hit), createFindSimilarButton(() => hit)),
    );
    const aspectRatio = clamp(hit.width / hit.height, MIN_TILE_ASPECT_RATIO, MAX_TILE_ASPECT_RATIO);
    tile.style.setProperty("--aspect-ratio", aspectRatio);
    tile.dataset.hitIndex = hitIndex;
    tile.addEventListener("keydown", createShortcutListener(getHitShortcuts(tile)));
    this.#buttonsByPhotoId.set(hit.id, openButton);
    return tile;
  }
}
