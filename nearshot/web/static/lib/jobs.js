// Polling of the server's background jobs, which continue when the view changes or the tab closes.
// A job object has the schema `Job` of /openapi.json.

import { get, sendRequest } from "./api.js";
import { createElement, setChildren } from "./dom.js";
import { formatNumber } from "./format.js";

const POLL_INTERVAL_MS = 250;

/** Return a promise that resolves after `durationMs` milliseconds. */
export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

/** Return whether `job` is defined and still running. */
export const isJobRunning = (job) => job?.state === "running";

/**
 * Fetch the latest job of a kind.
 * @param {"index" | "duplicates" | "trash" | "train" | "switch"} kind
 * @param {AbortSignal} signal
 * @returns {Promise<object | undefined>} Undefined if no such job has been started.
 */
export async function fetchLatestJob(kind, signal) {
  const jobs = await get("jobs", { signal });
  return jobs.find((job) => job.kind === kind);
}

/**
 * Poll a job until it ends, and meanwhile show its progress and a Stop button.
 * @param {object} job
 * @param {Element} progressContainer It is emptied when the job ends.
 * @param {AbortSignal} signal Stops the polling, but not the job.
 * @returns {Promise<object>} The job in its final state.
 */
export async function waitForJob(job, progressContainer, signal) {
  const titleLabel = createElement("span.grow", "Starting");
  const countLabel = createElement("span.muted");
  const labels = createElement("div.row", titleLabel, countLabel);
  const progressBar = createElement("progress", { ariaLabel: "Progress" });
  const stopJob = () => sendRequest("DELETE", `jobs/${job.kind}`);
  const stopButton = createElement("button", { onclick: stopJob }, "Stop");
  setChildren(progressContainer, createElement("div.job", labels, stopButton, progressBar));
  while (isJobRunning(job)) {
    if (job.stage) {
      const { title, done, total } = job.stage;
      setChildren(titleLabel, title);
      setChildren(countLabel, formatProgress(done, total));
      if (total) Object.assign(progressBar, { max: total, value: done });
      else progressBar.removeAttribute("value"); // Makes the bar indeterminate.
    }
    await sleep(POLL_INTERVAL_MS);
    job = await fetchLatestJob(job.kind, signal);
  }
  setChildren(progressContainer);
  return job;
}

function formatProgress(completedCount, totalCount) {
  if (completedCount === 0) return "";
  if (!totalCount) return formatNumber(completedCount);
  return `${formatNumber(completedCount)} of ${formatNumber(totalCount)}`;
}

/**
 * Create paragraphs for a job's interruption, error and log messages.
 * @param {object | undefined} job
 * @returns {import("./dom.js").Child[]}
 */
export function createJobMessages(job) {
  if (!job) return [];
  return [
    job.state === "stopped" && createElement("p.muted", "Stopped before it finished."),
    job.error && createElement("p.error.user-text", { role: "alert" }, job.error),
    job.notices.map((notice) => createElement("p.muted.user-text", notice)),
  ];
}
