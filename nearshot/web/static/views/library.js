// The library view: counts, root directories, skipped files, and a button that starts indexing.
// `status` is the response of `GET /api/status`.

import { setDirectoryOptions } from "../components/search_bar.js";
import { get, post } from "../lib/api.js";
import { createElement, createIcon, createPathLabel, setChildren } from "../lib/dom.js";
import { capitalize, formatCount, formatNumber } from "../lib/format.js";
import { createJobMessages, fetchLatestJob, isJobRunning, waitForJob } from "../lib/jobs.js";

const MAX_LISTED_FILES = 200;
const DAMAGED_FILE_REASON = "part of it is missing, so it is indexed as far as it decodes";
const INDEX_REPORT_CHANGE_KEYS = ["added", "changed", "moved", "missing"];

function createStatistics(status) {
  const countsByLabel = {
    Photos: status.photos,
    Files: status.files,
    Skipped: status.skipped.length,
  };
  if (status.pending > 0) countsByLabel["Not read yet"] = status.pending;
  if (status.provisional > 0) countsByLabel["Provisional"] = status.provisional;
  const items = Object.entries(countsByLabel).map(([label, count]) =>
    createElement("div", createElement("dt", label), createElement("dd", formatNumber(count))),
  );
  return createElement("dl.statistics", items);
}

function createRootDirectoriesCard(rootDirectories) {
  const rows = rootDirectories.map(({ path, files: fileCount, offline }) =>
    createElement(
      "li.row",
      createElement("span.grow", createPathLabel(path)),
      offline && createElement("span.badge.warning", "Offline"),
      createElement("span.muted", formatCount(fileCount, "file")),
    ),
  );
  const command = createElement("code", "nearshot index DIR");
  return createElement(
    "section.card",
    createElement("h2", "Folders"),
    rows.length > 0 && createElement("ul.list", rows),
    createElement("p.muted", "Add one in a terminal with ", command),
  );
}

/** Return a card that lists `{path, reason}` objects, or null if `files` is empty. */
function createProblemFilesCard(title, files) {
  if (files.length === 0) return null;
  const rows = files.slice(0, MAX_LISTED_FILES).map(({ path, reason }) =>
    createElement(
      "li",
      createElement("p", createPathLabel(path)),
      createElement("p.muted.user-text", capitalize(reason)),
    ),
  );
  const card = createElement(
    "section.card",
    createElement("h2", title),
    createElement("ul.list", rows),
  );
  const omittedCount = files.length - MAX_LISTED_FILES;
  if (omittedCount > 0) {
    const command = createElement("code", "nearshot status --json");
    const omittedText = `And ${formatNumber(omittedCount)} more. `;
    card.append(createElement("p.muted", omittedText, command, " lists all."));
  }
  return card;
}

function createAboutCard(status) {
  const activeModels = status.models.filter((model) => model.roles.length > 0);
  const valuesByLabel = {
    Location: status.library,
    Models: activeModels.map((model) => model.name).join(", "),
    Device: status.device.toUpperCase(),
  };
  const rows = Object.entries(valuesByLabel).map(([label, value]) =>
    createElement(
      "li.row",
      createElement("span.muted.label", label),
      createElement("span.grow", createPathLabel(value)),
    ),
  );
  const heading = createElement("h2", "About");
  return createElement("section.card", heading, createElement("ul.list", rows));
}

function createIndexSummary(report) {
  const changedKeys = INDEX_REPORT_CHANGE_KEYS.filter((key) => report[key] > 0);
  const changes = changedKeys.map((key) => `${formatNumber(report[key])} ${key}`);
  return createElement("p.success", `Refreshed: ${changes.join(", ") || "nothing has changed"}.`);
}

/**
 * Render the library view. If an indexing job is running, render it again when that ends.
 * @param {Element} container
 * @param {AbortSignal} signal Aborts when the user leaves the view.
 */
export async function renderLibraryView(container, signal) {
  const [status, settings, indexJob] = await Promise.all([
    get("status", { signal }),
    get("settings", { signal }),
    fetchLatestJob("index", signal),
  ]);
  setDirectoryOptions(settings.folders);
  const indexReport = indexJob?.state === "done" ? await get("index", { signal }) : null;
  const progressContainer = createElement(
    "div",
    { role: "status" },
    indexReport && createIndexSummary(indexReport),
    createJobMessages(indexJob),
  );

  async function startIndexing() {
    await post("index", { json: {} });
    await renderLibraryView(container, signal);
  }

  const refreshButton = createElement(
    "button.primary.requires-write",
    { onclick: startIndexing, disabled: isJobRunning(indexJob) || status.folders.length === 0 },
    createIcon("refresh"),
    "Refresh",
  );
  const damagedFiles = status.damaged.map((path) => ({ path, reason: DAMAGED_FILE_REASON }));
  const panel = createElement(
    "div.panel",
    createElement("div.row", createElement("h1.grow", "Library"), refreshButton),
    progressContainer,
    createStatistics(status),
    createRootDirectoriesCard(status.folders),
    createProblemFilesCard("Skipped files", status.skipped),
    createProblemFilesCard("Damaged files", damagedFiles),
    createAboutCard(status),
  );
  setChildren(container, panel);
  if (isJobRunning(indexJob)) {
    await waitForJob(indexJob, progressContainer, signal);
    await renderLibraryView(container, signal);
  }
}
