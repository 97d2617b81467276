// Image loading and caching. Images are fetched with the bearer token and displayed from data or
// blob URLs, so no image has a URL that works outside this page.

import { get } from "./api.js";
import { createElement } from "./dom.js";

const THUMBNAILS_PER_REQUEST = 16; // Tuned with benchmarks/serving.py.

/** A Map that evicts its oldest entry when it is full, and passes the value to `onEvict`. */
class FifoCache extends Map {
  #capacity;
  #onEvict;

  constructor(capacity, onEvict) {
    super();
    this.#capacity = capacity;
    this.#onEvict = onEvict;
  }

  set(key, value) {
    if (this.size >= this.#capacity) {
      const [oldestKey] = this.keys();
      this.#onEvict?.(this.get(oldestKey));
      this.delete(oldestKey);
    }
    return super.set(key, value);
  }
}

const thumbnailUrlsByPhotoId = new FifoCache(1500); // The keys are strings, as in `dataset`.
const blobUrlsByRequestPath = new FifoCache(40, (url) => URL.revokeObjectURL(url));

/** The thumbnail elements near the viewport that have not been requested yet. */
const queuedImages = new Set();
let isLoadingThumbnails = false;

const viewportObserver = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) queuedImages.add(target);
      else queuedImages.delete(target);
    }
    if (!isLoadingThumbnails) loadQueuedThumbnails();
  },
  { rootMargin: "300px" },
);

/** Load one batch at a time, so that images which scroll out of view are never requested. */
async function loadQueuedThumbnails() {
  isLoadingThumbnails = true;
  try {
    while (queuedImages.size > 0) {
      const images = [...queuedImages].slice(0, THUMBNAILS_PER_REQUEST);
      for (const image of images) queuedImages.delete(image);
      const query = images.map((image) => ["photo", image.dataset.photoId]);
      const urlsByPhotoId = await get("thumbnails", { query });
      for (const image of images) {
        viewportObserver.unobserve(image);
        const url = urlsByPhotoId[image.dataset.photoId];
        if (!url) continue; // The image stays blank. Opening it in the viewer shows the error.
        thumbnailUrlsByPhotoId.set(image.dataset.photoId, url);
        image.src ||= url; // `upgradeImage` may have set a larger image already.
      }
    }
  } finally {
    isLoadingThumbnails = false;
  }
}

/**
 * Create a thumbnail that loads lazily, when it approaches the viewport.
 * @param {number | string} photoId
 * @param {string} [alt]
 * @returns {HTMLImageElement}
 */
export function createThumbnail(photoId, alt = "") {
  const image = createElement("img", { alt, draggable: false, "data-photo-id": photoId });
  const cachedUrl = thumbnailUrlsByPhotoId.get(String(photoId));
  if (cachedUrl) image.src = cachedUrl;
  else viewportObserver.observe(image);
  return image;
}

/**
 * Fetch a JPEG of a photo, unless it is cached.
 * @param {number} photoId
 * @param {number} maxSide The maximum width and height in pixels.
 * @param {AbortSignal} signal
 * @returns {Promise<string>} A blob URL, which is valid until the cache evicts it.
 */
export async function loadImageUrl(photoId, maxSide, signal) {
  const path = `photos/${photoId}/picture?side=${maxSide}`;
  if (!blobUrlsByRequestPath.has(path)) {
    const blob = await get(path, { signal });
    blobUrlsByRequestPath.set(path, URL.createObjectURL(blob));
  }
  return blobUrlsByRequestPath.get(path);
}

/**
 * Replace the source of `image` with a higher resolution, once that is decoded.
 * @param {HTMLImageElement} image
 * @param {number} photoId
 * @param {number} maxSide The maximum width and height in pixels.
 * @param {AbortSignal} signal
 */
export async function upgradeImage(image, photoId, maxSide, signal) {
  const largerImage = createElement("img", { src: await loadImageUrl(photoId, maxSide, signal) });
  await largerImage.decode();
  if (maxSide < Number(image.dataset.maxSide)) return; // A larger request finished first.
  image.dataset.maxSide = maxSide;
  image.src = largerImage.src;
}
