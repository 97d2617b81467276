// Moving files to the trash: request a removal plan, have the user confirm it, then execute it.

import { get, post } from "../lib/api.js";
import { createElement, createPathLabel } from "../lib/dom.js";
import { formatBytes, formatCount, getFileName } from "../lib/format.js";
import { waitForJob } from "../lib/jobs.js";
import { confirmAction, showToast } from "./dialogs.js";

const MAX_SKIPPED_FILES_IN_DIALOG = 5;

/** Return a sentence for each of the first `maxCount` skipped files, and one for the rest. */
function describeSkippedFiles(skippedFiles, maxCount) {
  const sentences = skippedFiles
    .slice(0, maxCount)
    .map(({ file, reason }) => `${getFileName(file.path)} is kept: ${reason}`);
  const omittedCount = skippedFiles.length - maxCount;
  if (omittedCount > 0) sentences.push(`Also kept: ${formatCount(omittedCount, "other file")}.`);
  return sentences;
}

function createDirectoryRow({ folder: directory, files: fileCount, size: byteCount }) {
  return createElement(
    "tr",
    createElement("th", createPathLabel(directory)),
    createElement("td", formatCount(fileCount, "file")),
    createElement("td", formatBytes(byteCount)),
  );
}

function createPlanSummary({ folders: directoryTotals, held: skippedFiles }) {
  const tableBody = createElement("tbody", directoryTotals.map(createDirectoryRow));
  const warnings = describeSkippedFiles(skippedFiles, MAX_SKIPPED_FILES_IN_DIALOG);
  const hint = "Each file is checked again first. To undo the removal, run nearshot restore.";
  return [
    createElement("div.scrollable", createElement("table", tableBody)),
    warnings.map((warning) => createElement("p.warning.user-text", warning)),
    createElement("p.muted", hint),
  ];
}

/**
 * Move files to the system trash, after the user confirms the server's plan.
 * @param {{job: number, files?: number[], keep?: number[]}} planRequest The body of
 *   `POST /api/trash/plan`.
 * @param {Element} progressContainer
 * @param {AbortSignal} signal
 * @returns {Promise<Set<string> | null>} The moved paths. Null if the plan is empty or canceled.
 */
export async function confirmAndTrashFiles(planRequest, progressContainer, signal) {
  const plan = await post("trash/plan", { json: planRequest, signal });
  if (plan.files === 0) {
    showToast(describeSkippedFiles(plan.held, 1)[0] ?? "There are no copies left to trash.");
    return null;
  }
  const title = `Move ${formatCount(plan.files, "file")} (${formatBytes(plan.size)}) to the trash?`;
  const isConfirmed = await confirmAction(title, createPlanSummary(plan), "Move to trash");
  if (!isConfirmed) return null;

  const startedJob = await post("trash", { json: { plan: plan.plan } });
  const job = await waitForJob(startedJob, progressContainer, signal);
  if (job.state !== "done") {
    throw new Error(job.error ?? "Stopped. Some files may have been moved.");
  }
  const { moved: movedFiles, held: skippedFiles } = await get("trash", { signal });
  const summary = `Moved ${formatCount(movedFiles.length, "file")} to the trash.`;
  showToast([summary, ...describeSkippedFiles(skippedFiles, 1)].join(" "));
  return new Set(movedFiles.map((file) => file.path));
}
