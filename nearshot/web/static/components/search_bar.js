// The search field, the query photo and the filters. They write to the URL and are updated from it.

import { get } from "../lib/api.js";
import { createElement, createIcon, createShortcutListener, setChildren } from "../lib/dom.js";
import { formatBytes } from "../lib/format.js";
import { createThumbnail } from "../lib/image_cache.js";
import { getUrlParams, updateSearchParams } from "../lib/router.js";
import { showToast } from "./dialogs.js";

const DEBOUNCE_MS = 120; // From the last keystroke to the search.

const queryForm = document.querySelector("#query");
const filterForm = document.querySelector("#filters");
const filterToggle = document.querySelector("#toggle-filters");
const queryPhotoContainer = document.querySelector("#query-photos");
const uploadInput = document.querySelector("#upload");
// Each field's `name` is its URL parameter.
const filterFields = [...filterForm.querySelectorAll("[name]")];
const allFields = [queryForm.elements.q, ...filterFields];

/** The files uploaded since the page loaded, by the value of the URL parameter `upload`. */
const uploadsByKey = new Map();

let debounceTimer;
let shouldReplaceHistory = false; // Continuous typing makes only one history entry.

/**
 * Return the uploaded query photo that the URL refers to.
 * @returns {{file: File, previewUrl: string} | undefined}
 */
export function getCurrentUpload() {
  return uploadsByKey.get(getUrlParams().get("upload"));
}

/** Update the fields and the query photo from the URL. */
export function syncSearchBarWithUrl() {
  const params = getUrlParams();
  for (const field of allFields) {
    const value = params.get(field.name) ?? "";
    if (field.value !== value) field.value = value; // An assignment would disturb the typing.
  }
  const hasFilter = filterFields.some((field) => field.value);
  filterToggle.classList.toggle("active", hasFilter);
  if (hasFilter || params.has("view")) setFiltersVisible(hasFilter);

  const upload = getCurrentUpload();
  setChildren(
    queryPhotoContainer,
    params.has("like") && createPhotoChip(createThumbnail(params.get("like")), "Example photo"),
    upload && createPhotoChip(createUploadPreview(upload), upload.file.name),
  );
}

/**
 * Set the options of the directory filter.
 * @param {Record<string, string>} pathsById The library's root directories.
 */
export function setDirectoryOptions(pathsById) {
  const select = filterForm.elements.folder;
  setChildren(
    select,
    createElement("option", { value: "" }, "Any"),
    Object.entries(pathsById).map(([id, path]) => createElement("option", { value: id }, path)),
  );
  select.value = getUrlParams().get("folder") ?? "";
}

/**
 * Add the search bar's event listeners. Call this once.
 * @param {number} maxUploadBytes The server's size limit for a query photo.
 */
export function initSearchBar(maxUploadBytes) {
  addFormListeners(queryForm);
  addFormListeners(filterForm);
  addUploadListeners((file) => searchByUpload(file, maxUploadBytes));
  addEventListener("popstate", startNewHistoryEntry);
  addEventListener("keydown", createShortcutListener({ "/": () => queryForm.elements.q.select() }));
  filterToggle.addEventListener("click", () => setFiltersVisible(filterForm.hidden));
  filterForm.elements.camera.addEventListener("focus", async ({ target }) => {
    const cameras = await get("cameras");
    const options = cameras.map((camera) => createElement("option", { value: camera }));
    setChildren(target.list, options);
  });
}

function addFormListeners(form) {
  form.addEventListener("input", (event) => {
    if (event.target.name) scheduleSearch(event); // The file input has no name.
  });
  form.addEventListener("compositionend", scheduleSearch);
  form.addEventListener("reset", scheduleSearch);
  form.addEventListener("focusin", startNewHistoryEntry);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    submitSearch();
    startNewHistoryEntry();
  });
}

/** Call `onFile` with a file that is chosen, pasted or dropped, or undefined if there is none. */
function addUploadListeners(onFile) {
  document.querySelector("#choose-photo").addEventListener("click", () => uploadInput.click());
  uploadInput.addEventListener("change", () => {
    onFile(uploadInput.files[0]);
    uploadInput.value = ""; // Otherwise choosing the same file again fires no event.
  });
  addEventListener("paste", (event) => onFile(event.clipboardData.files[0]));
  for (const eventType of ["dragover", "dragleave", "drop"]) {
    addEventListener(eventType, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("drag-over", eventType === "dragover");
      if (eventType === "drop") onFile(event.dataTransfer.files[0]);
    });
  }
}

function startNewHistoryEntry() {
  shouldReplaceHistory = false;
}

function submitSearch() {
  clearTimeout(debounceTimer);
  const valuesByName = Object.fromEntries(allFields.map((field) => [field.name, field.value]));
  updateSearchParams(valuesByName, { replace: shouldReplaceHistory });
  shouldReplaceHistory = true;
}

function scheduleSearch(event) {
  clearTimeout(debounceTimer);
  // During IME composition, the field holds unfinished text.
  if (!event.isComposing) debounceTimer = setTimeout(submitSearch, DEBOUNCE_MS);
}

function searchByUpload(file, maxUploadBytes) {
  if (!file) return;
  if (file.size > maxUploadBytes) {
    showToast(`${file.name} is too large. The limit is ${formatBytes(maxUploadBytes)}.`);
    return;
  }
  const uploadKey = String(Date.now());
  uploadsByKey.set(uploadKey, { file, previewUrl: URL.createObjectURL(file) });
  updateSearchParams({ upload: uploadKey, like: "", q: "" });
}

function setFiltersVisible(isVisible) {
  filterForm.hidden = !isVisible;
  filterToggle.ariaExpanded = isVisible;
}

/** Create a button that shows the query photo, and removes it from the query when clicked. */
function createPhotoChip(image, title) {
  const properties = {
    type: "button",
    ariaLabel: "Remove the example photo",
    title,
    onclick: () => updateSearchParams({ like: "", upload: "" }),
  };
  return createElement("button", properties, image, createIcon("cross"));
}

function createUploadPreview({ previewUrl }) {
  // The server decodes formats that the browser cannot, such as RAW.
  const showFallbackIcon = ({ target }) => target.replaceWith(createIcon("image"));
  return createElement("img", { src: previewUrl, alt: "", onerror: showFallbackIcon });
}
