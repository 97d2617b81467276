// The result of a training run: validation metrics and top hits, before and after.

import { get } from "../lib/api.js";
import { createElement } from "../lib/dom.js";
import { capitalize } from "../lib/format.js";
import { createThumbnail } from "../lib/image_cache.js";

/** The table's rows. `getValue` takes the metrics of one model, as `evaluate` prints them. */
const METRICS = [
  { label: "Text search (mAP)", getValue: (metrics) => metrics.text_to_image?.map },
  { label: "Text search (recall@1)", getValue: (metrics) => metrics.text_to_image?.["recall@1"] },
  { label: "Photo search (mAP)", getValue: (metrics) => metrics.image_to_image?.map },
  { label: "Classification (top-1)", getValue: (metrics) => metrics.zero_shot_top1 },
  {
    label: "Same or different (equal error rate)",
    getValue: (metrics) => metrics.verification?.eer,
    lowerIsBetter: true,
  },
];
const COLUMN_TITLES = ["On examples not used for training", "Before", "After"];

/** Return a table row, or null if the run did not measure this metric. */
function createMetricRow(result, { label, getValue, lowerIsBetter = false }) {
  const valueBefore = getValue(result.before);
  const valueAfter = getValue(result.after);
  if (valueBefore == null || valueAfter == null) return null;
  const beforeCell = createElement("td", valueBefore.toFixed(3));
  const afterCell = createElement("td", valueAfter.toFixed(3));
  if (afterCell.textContent !== beforeCell.textContent) {
    const hasImproved = lowerIsBetter ? valueAfter < valueBefore : valueAfter > valueBefore;
    afterCell.classList.add(hasImproved ? "success" : "error");
  }
  return createElement("tr", createElement("th", label), beforeCell, afterCell);
}

function createMetricTable(result) {
  const rows = METRICS.map((metric) => createMetricRow(result, metric)).filter(Boolean);
  if (rows.length === 0) return null;
  const headerCells = COLUMN_TITLES.map((title) => createElement("th", title));
  const header = createElement("thead", createElement("tr", headerCells));
  return createElement("table", header, createElement("tbody", rows));
}

function createThumbnailRow(label, photoIds) {
  const cells = photoIds.map((photoId) => createElement("span", createThumbnail(photoId)));
  return createElement("div.thumbnail-row", createElement("span.muted", label), cells);
}

function createQueryComparison({ text, before, after }) {
  return createElement(
    "div.query-comparison",
    createElement("h3.user-text", text),
    createThumbnailRow("Before", before),
    createThumbnailRow("After", after),
  );
}

async function downloadReport() {
  // A plain link cannot send the bearer token.
  const href = URL.createObjectURL(await get("training/report"));
  createElement("a", { href, download: "training.html" }).click();
}

/**
 * Create the card that summarizes a training run.
 * @param {object} result The response of `GET /api/training`.
 * @returns {HTMLElement}
 */
export function createTrainingResultCard(result) {
  const badge = result.promoted
    ? createElement("span.badge.success", "Promoted")
    : createElement("span.badge.warning", "Not promoted");
  const header = createElement(
    "div.row",
    createElement("h2.user-text", result.model),
    badge,
    createElement("span.grow"),
    createElement("button", { onclick: downloadReport }, "Full report"),
  );
  return createElement(
    "section.card",
    header,
    createElement("p", capitalize(result.reason)),
    createMetricTable(result),
    result.comparisons.map(createQueryComparison),
  );
}
