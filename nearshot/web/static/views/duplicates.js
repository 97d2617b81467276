// The duplicates view: runs the duplicates job, then shows its groups one at a time for review.

import { showToast } from "../components/dialogs.js";
import { DuplicateGroupCards } from "../components/duplicate_group.js";
import { confirmAndTrashFiles } from "../components/trash.js";
import { post, sendRequest } from "../lib/api.js";
import {
  createElement,
  createEmptyState,
  createIcon,
  createIconButton,
  createShortcutListener,
  setChildren,
} from "../lib/dom.js";
import { formatBytes, formatNumber } from "../lib/format.js";
import { createJobMessages, fetchLatestJob, isJobRunning, waitForJob } from "../lib/jobs.js";
import { clamp } from "../lib/math.js";
import { ReviewQueue } from "../lib/review_queue.js";
import { getUrlParams, navigate, reloadView } from "../lib/router.js";

const SHORTCUT_HINTS = [
  ["← →", "other groups"],
  ["1–9", "select"],
  ["Z", "zoom"],
  ["N", "selected are not duplicates"],
  ["T", "trash selected"],
];

function createSimilarToggle() {
  const checkbox = createElement("input", {
    type: "checkbox",
    checked: getUrlParams().has("similar"),
    onchange: () => navigate({ view: "duplicates", similar: checkbox.checked ? "1" : "" }),
  });
  return createElement("label.row", checkbox, "Include similar shots");
}

function createNoGroupsState(title) {
  const buttonContent = [createIcon("refresh"), "Search again"];
  const rerunButton = createElement("button", { onclick: reloadView }, buttonContent);
  return createEmptyState("check", title, createSimilarToggle(), rerunButton);
}

function createShortcutHints() {
  const hints = SHORTCUT_HINTS.map(([keys, description]) =>
    createElement("span", createElement("kbd", keys), ` ${description}`),
  );
  return createElement("p.shortcut-hints.muted", hints);
}

/** Displays one group of a `ReviewQueue`, and applies the user's decisions to it. */
class DuplicateReview {
  #container;
  #queue;
  #signal;
  #progressContainer = createElement("div");
  #groupIndex = 0;
  /** @type {DuplicateGroupCards | undefined} Undefined when no group is displayed. */
  #groupCards;
  #isBusy = false;

  constructor(container, queue, signal) {
    this.#container = container;
    this.#queue = queue;
    this.#signal = signal;
    addEventListener("keydown", (event) => this.#handleKeyDown(event), { signal });
    signal.addEventListener("abort", () => this.#groupCards?.abortRequests());
  }

  /** Display the group at `groupIndex`, or the nearest one that exists. */
  async renderGroup(groupIndex) {
    await this.#queue.ensureLoaded(groupIndex + 1);
    if (this.#signal.aborted) return;
    this.#groupCards?.abortRequests();
    this.#groupCards = undefined;
    if (this.#queue.length === 0) {
      setChildren(this.#container, createNoGroupsState("Every group is reviewed"));
      return;
    }
    this.#groupIndex = clamp(groupIndex, 0, this.#queue.groups.length - 1);
    this.#groupCards = new DuplicateGroupCards(this.#queue.groups[this.#groupIndex], {
      onMarkDifferent: (files) => this.#runExclusively(() => this.#markDifferent(files)),
      onTrashSelected: () => this.#runExclusively(() => this.#trashSelectedFiles()),
    });
    const review = createElement(
      "div.duplicate-review",
      this.#createToolbar(),
      this.#groupCards.element,
      this.#progressContainer,
      createElement("div.row.footer", createShortcutHints(), this.#groupCards.trashButton),
    );
    setChildren(this.#container, review);
  }

  get #currentFiles() {
    return this.#queue.groups[this.#groupIndex].files;
  }

  get #selectedFiles() {
    return this.#currentFiles.filter((file) => file.isSelected);
  }

  #createToolbar() {
    const { length: groupCount, freeableBytes } = this.#queue;
    const showPrevious = () => this.#showAdjacentGroup(-1);
    const showNext = () => this.#showAdjacentGroup(1);
    const previousButton = createIconButton("chevron-left", "Previous group", showPrevious);
    const nextButton = createIconButton("chevron-right", "Next group", showNext);
    previousButton.disabled = this.#groupIndex === 0;
    nextButton.disabled = this.#groupIndex === groupCount - 1;
    const title = `Group ${formatNumber(this.#groupIndex + 1)} of ${formatNumber(groupCount)}`;
    const trashAllButton = createElement(
      "button",
      { onclick: () => this.#runExclusively(() => this.#trashAllCopies()) },
      `Trash all copies (${formatBytes(freeableBytes)})`,
    );
    return createElement(
      "div.row.toolbar",
      createElement("div.row.pager", previousButton, createElement("h2", title), nextButton),
      createSimilarToggle(),
      freeableBytes > 0 && trashAllButton,
    );
  }

  #handleKeyDown(event) {
    if (!this.#groupCards) return;
    const trashSelectedFiles = () => this.#runExclusively(() => this.#trashSelectedFiles());
    const onKeyDown = createShortcutListener({
      ...this.#groupCards.getShortcuts((direction) => this.#showAdjacentGroup(direction)),
      n: () => this.#runExclusively(() => this.#markSelectionDifferent()),
      t: trashSelectedFiles,
      Delete: trashSelectedFiles,
    });
    onKeyDown(event);
  }

  /** Skip `action` while another runs, so that no input acts on a group that is being replaced. */
  async #runExclusively(action) {
    if (this.#isBusy) return;
    this.#isBusy = true;
    try {
      await action();
    } finally {
      this.#isBusy = false;
    }
  }

  #showAdjacentGroup(direction) {
    return this.#runExclusively(() => this.renderGroup(this.#groupIndex + direction));
  }

  async #trashSelectedFiles() {
    const fileIds = this.#selectedFiles.map((file) => file.file_id);
    if (fileIds.length === 0) return showToast("Select the files to trash first.");
    const request = { job: this.#queue.jobId, files: fileIds };
    const movedPaths = await confirmAndTrashFiles(request, this.#progressContainer, this.#signal);
    if (!movedPaths) return;
    this.#queue.removeFiles(this.#groupIndex, (file) => movedPaths.has(file.path));
    await this.renderGroup(this.#groupIndex);
  }

  /** Trash the copies of all groups, except the files that are unselected in a loaded group. */
  async #trashAllCopies() {
    const unselectedFiles = this.#queue.loadedFiles.filter((file) => !file.isSelected);
    const request = { job: this.#queue.jobId, keep: unselectedFiles.map((file) => file.file_id) };
    const movedPaths = await confirmAndTrashFiles(request, this.#progressContainer, this.#signal);
    if (movedPaths) reloadView();
  }

  #markSelectionDifferent() {
    // A group of two files has only one pair, so it needs no selection.
    const isPair = this.#currentFiles.length === 2;
    return this.#markDifferent(isPair ? this.#currentFiles.slice(1) : this.#selectedFiles);
  }

  /** Mark the photos of `files` as different from each other photo of the group. */
  async #markDifferent(files) {
    const photoIds = new Set(files.map((file) => file.photo_id));
    const groupPhotoIds = new Set(this.#currentFiles.map((file) => file.photo_id));
    const otherPhotoIds = groupPhotoIds.difference(photoIds);
    if (photoIds.size === 0) return showToast("Select the files that are not duplicates first.");
    if (otherPhotoIds.size === 0) {
      return showToast("Leave one file unselected that is not identical to a selected file.");
    }

    const pairPaths = [];
    for (const photoId of photoIds) {
      for (const otherPhotoId of otherPhotoIds) pairPaths.push(`pairs/${photoId}/${otherPhotoId}`);
    }
    for (const path of pairPaths) await sendRequest("PUT", path, { json: { same: false } });
    const isMarked = (file) => photoIds.has(file.photo_id);
    const restoreGroup = this.#queue.removeFiles(this.#groupIndex, isMarked);

    const undoMarks = async () => {
      for (const path of pairPaths) await sendRequest("DELETE", path);
      const restoredIndex = restoreGroup();
      await this.renderGroup(restoredIndex);
    };
    const undoAction = { label: "Undo", onClick: () => this.#runExclusively(undoMarks) };
    showToast("Marked as not a duplicate.", undoAction);
    await this.renderGroup(this.#groupIndex);
  }
}

/**
 * Start a duplicates job, show its progress, and then show its groups for review.
 * @param {Element} container
 * @param {AbortSignal} signal Aborts when the user leaves the view.
 */
export async function renderDuplicatesView(container, signal) {
  const progressContainer = createElement("div.full-width");
  const hint = createElement("p", "Only photos that are new since last time need comparing.");
  const title = "Looking for duplicates";
  setChildren(container, createEmptyState("copies", title, hint, progressContainer));

  // A job that is already running may have other options, so its result is not reused.
  const previousJob = await fetchLatestJob("duplicates", signal);
  if (isJobRunning(previousJob)) await waitForJob(previousJob, progressContainer, signal);
  const startedJob = await post("duplicates", { json: { similar: getUrlParams().has("similar") } });
  const job = await waitForJob(startedJob, progressContainer, signal);
  if (job.state !== "done") {
    const messages = createJobMessages(job);
    setChildren(container, createEmptyState("info", "The search did not finish", messages));
    return;
  }

  const queue = new ReviewQueue(signal);
  await queue.ensureLoaded(0);
  if (queue.length > 0) await new DuplicateReview(container, queue, signal).renderGroup(0);
  else setChildren(container, createNoGroupsState("There are no duplicates"));
}
