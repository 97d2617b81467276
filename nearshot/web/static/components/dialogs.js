// Toasts and modal dialogs.

import { createElement, setChildren } from "../lib/dom.js";

const TOAST_DURATION_MS = 8000;
const toastContainer = document.querySelector("#toasts");

/**
 * Show a temporary message, which replaces the previous one.
 * @param {string} message
 * @param {{label: string, onClick: () => unknown}} [action] A button, such as "Undo".
 */
export function showToast(message, action) {
  const toast = createElement("div.toast", message);
  if (action) {
    const runAction = () => {
      toast.remove();
      action.onClick();
    };
    toast.append(createElement("button", { onclick: runAction }, action.label));
  }
  setChildren(toastContainer, toast);
  // A modal dialog is drawn above everything outside it, so the toast must be its descendant.
  const parent = document.querySelector("dialog[open]") ?? document.body;
  parent.append(toastContainer);
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}

/**
 * Add `dialog` to the document as a modal, and remove it when it closes.
 * @param {HTMLDialogElement} dialog
 */
export function showModalDialog(dialog) {
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * Ask the user to confirm a destructive action. Cancel has the focus, so Enter alone cancels.
 * @param {string} title
 * @param {import("../lib/dom.js").Child} content
 * @param {string} confirmLabel
 * @returns {Promise<boolean>} Whether the user confirmed.
 */
export function confirmAction(title, content, confirmLabel) {
  const dialog = createElement("dialog.confirmation", { ariaLabel: title });
  const buttons = createElement(
    "div.row",
    createElement("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
    createElement("button.danger", { onclick: () => dialog.close("confirmed") }, confirmLabel),
  );
  setChildren(dialog, createElement("h2", title), content, buttons);
  showModalDialog(dialog);
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "confirmed"));
  });
}
