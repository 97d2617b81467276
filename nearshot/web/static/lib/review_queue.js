// The duplicate groups that remain to be reviewed.

import { get } from "./api.js";

const GROUPS_PER_PAGE = 20;

/**
 * A lazily loaded, editable copy of the result of the last duplicates job. The server's list does
 * not change during a review, so page offsets stay valid when groups are removed here.
 */
export class ReviewQueue {
  /** @type {import("../components/duplicate_group.js").ReviewGroup[]} Loaded and not reviewed. */
  groups = [];
  /** Every file that has been loaded, including those of reviewed groups. */
  loadedFiles = [];
  /** The job that found the groups. File ids are valid only for this job. */
  jobId;
  /** The bytes that bulk removal would free, over all groups. */
  freeableBytes;
  #signal;
  #loadedGroupCount = 0;
  #totalGroupCount = Infinity;

  /** @param {AbortSignal} signal Aborts the page requests. */
  constructor(signal) {
    this.#signal = signal;
  }

  /** The number of groups to review, including those that are not loaded yet. */
  get length() {
    return this.groups.length + this.#totalGroupCount - this.#loadedGroupCount;
  }

  /** Load the next page if `groups[groupIndex]` does not exist and the server has more groups. */
  async ensureLoaded(groupIndex) {
    const offset = this.#loadedGroupCount;
    if (groupIndex < this.groups.length || offset >= this.#totalGroupCount) return;
    const query = { offset, limit: GROUPS_PER_PAGE };
    const page = await get("duplicates", { query, signal: this.#signal });
    this.jobId ??= page.job;
    if (page.job !== this.jobId) throw new Error("The groups have changed. Reload the page.");
    if (offset !== this.#loadedGroupCount) return; // A concurrent call has added this page.
    this.#appendPage(page);
  }

  /**
   * Remove files from a group, and the group from the queue if fewer than two files remain.
   * @param {number} groupIndex
   * @param {(file: object) => boolean} shouldRemove
   * @returns {() => number} A function that undoes the removal and returns the group's index.
   */
  removeFiles(groupIndex, shouldRemove) {
    const group = this.groups[groupIndex];
    const originalFiles = group.files;
    group.files = originalFiles.filter((file) => !shouldRemove(file));
    if (group.files.length < 2) this.groups.splice(groupIndex, 1);
    return () => {
      group.files = originalFiles;
      if (!this.groups.includes(group)) this.groups.splice(groupIndex, 0, group);
      return this.groups.indexOf(group);
    };
  }

  #appendPage(page) {
    const skipReasonsByFileId = new Map(
      page.held.map(({ file, reason }) => [file.file_id, reason]),
    );
    const removableFileIds = new Set(page.spare);
    for (const { keep: keeper, others, reason } of page.groups) {
      const files = [keeper, ...others].map((file) => ({
        ...file,
        skipReason: skipReasonsByFileId.get(file.file_id),
        isSelected: removableFileIds.has(file.file_id),
      }));
      this.groups.push({ keeperReason: reason, files });
      this.loadedFiles.push(...files);
    }
    this.#loadedGroupCount += page.groups.length;
    this.#totalGroupCount = page.total;
    this.freeableBytes = page.freeable;
  }
}
