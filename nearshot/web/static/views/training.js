// The training view: the stored marks, training on them, and switching between models.

import { showToast } from "../components/dialogs.js";
import { createTrainingResultCard } from "../components/training_result.js";
import { get, post, sendRequest } from "../lib/api.js";
import { createElement, createIcon, createIconButton, setChildren } from "../lib/dom.js";
import { formatDateTime, formatNumber } from "../lib/format.js";
import { createJobMessages, isJobRunning, waitForJob } from "../lib/jobs.js";

const ROLE_LABELS = { text: "Text search", photo: "Photo search", duplicates: "Duplicates" };
const INTRODUCTION =
  "A mark changes the results of its own search at once. Training applies your marks to other " +
  "photos and other searches. The new model is used only if it tests better.";

/** Delete all marks of one query text, and offer to undo that. */
async function removeMarks(text, marks, rerender) {
  async function restoreMarks() {
    for (const { id, right } of marks) {
      await sendRequest("PUT", "marks", { json: { text, photo: id, right } });
    }
    await rerender();
  }

  await sendRequest("DELETE", "marks", { query: { text } });
  showToast("Marks removed.", { label: "Undo", onClick: restoreMarks });
  await rerender();
}

function createMarksRow(text, marks, rerender) {
  const rightCount = marks.filter((mark) => mark.right).length;
  const href = `?${new URLSearchParams({ q: text })}`;
  const searchLink = createElement("a.user-text", { href, "data-view": "photos" }, text);
  const onRemove = () => removeMarks(text, marks, rerender);
  return createElement(
    "li.row",
    createElement("span.grow", searchLink),
    createElement("span.badge.success", `${formatNumber(rightCount)} right`),
    createElement("span.badge.error", `${formatNumber(marks.length - rightCount)} wrong`),
    createIconButton("trash", `Remove the marks of ${text}`, onRemove),
  );
}

function createMarksCard(marks, rerender) {
  const marksByText = Map.groupBy(marks, (mark) => mark.text);
  const rows = [...marksByText].map(([text, group]) => createMarksRow(text, group, rerender));
  const emptyHint = "None yet. Search for something, then mark results right or wrong.";
  const content =
    rows.length > 0 ? createElement("ul.list", rows) : createElement("p.muted", emptyHint);
  return createElement("section.card", createElement("h2", "Marks"), content);
}

function createModelRow({ name, note, created, trained, roles }, startJob, disabled) {
  const origin = trained ? `Trained ${formatDateTime(created)}` : "Pretrained";
  const summary = createElement(
    "div.grow.model-summary",
    createElement("p.user-text", name),
    createElement("p.muted.user-text", note ? `${origin} · ${note}` : origin),
  );
  const roleBadges = roles.map((role) => createElement("span.badge.success", ROLE_LABELS[role]));
  const isUsedForSearch = roles.some((role) => role !== "duplicates");
  const useButton = createElement(
    "button",
    { onclick: () => startJob("models/use", { name }), disabled, ariaLabel: `Use ${name}` },
    "Use",
  );
  return createElement("li.row", summary, roleBadges, !isUsedForSearch && useButton);
}

function createModelsCard(status, startJob, disabled) {
  const rollbackButton = createElement(
    "button",
    { onclick: () => startJob("models/rollback"), disabled },
    createIcon("back"),
    "Roll back",
  );
  const heading = createElement("h2.grow", "Models");
  const rows = status.models.toReversed().map((model) => createModelRow(model, startJob, disabled));
  return createElement(
    "section.card",
    createElement("div.row", heading, status.can_roll_back && rollbackButton),
    createElement("ul.list", rows),
  );
}

/**
 * Render the training view. If a training or switch job is running, render it again when that ends.
 * @param {Element} container
 * @param {AbortSignal} signal Aborts when the user leaves the view.
 */
export async function renderTrainingView(container, signal) {
  const [marks, status, allJobs] = await Promise.all([
    get("marks", { signal }),
    get("status", { signal }),
    get("jobs", { signal }),
  ]);
  const modelJobs = allJobs.filter(({ kind }) => kind === "train" || kind === "switch");
  const trainingJob = modelJobs.find(({ kind }) => kind === "train");
  const [newestJob] = modelJobs.toSorted((a, b) => b.id - a.id);
  const runningJob = modelJobs.find(isJobRunning);
  const isBusy = runningJob !== undefined;
  const trainingResult = trainingJob?.state === "done" ? await get("training", { signal }) : null;

  async function rerender() {
    if (!signal.aborted) await renderTrainingView(container, signal);
  }

  async function startJob(path, json) {
    await post(path, { json });
    await rerender();
  }

  const trainButton = createElement(
    "button.primary",
    { onclick: () => startJob("training"), disabled: isBusy || marks.length === 0 },
    createIcon("sparkle"),
    "Train",
  );
  const progressContainer = createElement("div", createJobMessages(newestJob));
  const panel = createElement(
    "div.panel",
    createElement("div.row", createElement("h1.grow", "Training"), trainButton),
    createElement("p.muted", INTRODUCTION),
    progressContainer,
    trainingResult && createTrainingResultCard(trainingResult),
    createMarksCard(marks, rerender),
    createModelsCard(status, startJob, isBusy),
  );
  setChildren(container, panel);
  if (runningJob) {
    await waitForJob(runningJob, progressContainer, signal);
    await rerender();
  }
}
