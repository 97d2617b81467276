// Synchronized zoom and pan for images. The scaling itself is in css/photos.css.

import { clamp } from "../lib/math.js";

/** The maximum width and height of the images that are requested for zooming. */
export const ZOOMED_IMAGE_SIDE_PX = 4096;

const KEYBOARD_PAN_PERCENT = 10;
const KEYBOARD_SCROLL_PX = 80;
const MAX_CLICK_MOVEMENT_PX = 8; // A pointer that moves further is dragging, not clicking.

/** Zooms every `.zoom-pane` in a container to one relative point, which follows the pointer. */
export class ZoomController {
  #container;
  #onZoomIn;
  #originXPercent = 50;
  #originYPercent = 50;
  #pointerDownEvent;

  /**
   * @param {HTMLElement} container
   * @param {() => unknown} onZoomIn Called on each zoom in, to load higher resolutions.
   */
  constructor(container, onZoomIn) {
    this.#container = container;
    this.#onZoomIn = onZoomIn;
    container.addEventListener("pointerdown", (event) => {
      this.#pointerDownEvent = event;
    });
    container.addEventListener("pointermove", (event) => {
      if (this.isZoomed) this.#moveOriginToPointer(event);
    });
    container.addEventListener("click", (event) => this.#handleClick(event));
  }

  get isZoomed() {
    return this.#container.classList.contains("zoomed");
  }

  /** Zoom in or out. */
  toggle() {
    this.#container.classList.toggle("zoomed");
    if (this.isZoomed) this.#onZoomIn();
  }

  /** Zoom out. */
  reset() {
    this.#container.classList.remove("zoomed");
  }

  /**
   * Return the keyboard shortcuts: Z toggles the zoom, and the arrow keys pan while zoomed in.
   * @param {(direction: -1 | 1) => unknown} onNavigate For left and right, when not zoomed in.
   * @returns {Record<string, Function>} Handlers by key, for `createShortcutListener`.
   */
  getShortcuts(onNavigate) {
    return {
      z: () => this.toggle(),
      ArrowLeft: () => (this.isZoomed ? this.#pan(-1, 0) : onNavigate(-1)),
      ArrowRight: () => (this.isZoomed ? this.#pan(1, 0) : onNavigate(1)),
      ArrowUp: () => (this.isZoomed ? this.#pan(0, -1) : scrollBy(0, -KEYBOARD_SCROLL_PX)),
      ArrowDown: () => (this.isZoomed ? this.#pan(0, 1) : scrollBy(0, KEYBOARD_SCROLL_PX)),
    };
  }

  #handleClick(event) {
    if (!event.target.closest(".zoom-pane")) return;
    const downEvent = this.#pointerDownEvent;
    if (Math.hypot(event.x - downEvent.x, event.y - downEvent.y) > MAX_CLICK_MOVEMENT_PX) return;
    this.#moveOriginToPointer(event);
    this.toggle();
  }

  #pan(xDirection, yDirection) {
    this.#setOrigin(
      this.#originXPercent + KEYBOARD_PAN_PERCENT * xDirection,
      this.#originYPercent + KEYBOARD_PAN_PERCENT * yDirection,
    );
  }

  #moveOriginToPointer(event) {
    const paneBounds = event.target.closest(".zoom-pane")?.getBoundingClientRect();
    if (!paneBounds) return;
    this.#setOrigin(
      (100 * (event.x - paneBounds.x)) / paneBounds.width,
      (100 * (event.y - paneBounds.y)) / paneBounds.height,
    );
  }

  #setOrigin(xPercent, yPercent) {
    this.#originXPercent = clamp(xPercent, 0, 100);
    this.#originYPercent = clamp(yPercent, 0, 100);
    this.#container.style.setProperty("--zoom-origin-x", `${this.#originXPercent}%`);
    this.#container.style.setProperty("--zoom-origin-y", `${this.#originYPercent}%`);
  }
}
