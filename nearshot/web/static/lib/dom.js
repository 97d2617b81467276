// DOM construction and keyboard shortcuts. Strings always become text nodes, never markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** @typedef {Node | string | Child[] | false | null | undefined} Child Falsy values are omitted. */

/**
 * Create an element, as in `createElement("p.muted", { title, onclick }, "text", child)`.
 * @param {string} selector A tag name, followed by any number of `.class` names.
 * @param {...(object | Child)} children A leading plain object sets properties, or attributes
 *   where the element has no such property.
 * @returns {HTMLElement}
 */
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(properties)) {
    if (name in element) element[name] = value;
    else element.setAttribute(name, value);
  }
  return setChildren(element, ...children);
}

/**
 * Replace the children of `element`.
 * @param {Element} element
 * @param {...Child} children
 * @returns {Element} `element`.
 */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/**
 * Create a decorative icon.
 * @param {string} iconName The id of a `<symbol>` in index.html.
 * @returns {SVGElement}
 */
export function createIcon(iconName) {
  const symbolReference = document.createElementNS(SVG_NAMESPACE, "use");
  symbolReference.setAttribute("href", `#${iconName}`);
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.classList.add("icon");
  svg.ariaHidden = true;
  svg.append(symbolReference);
  return svg;
}

/**
 * Create a round button that shows only an icon.
 * @param {string} iconName
 * @param {string} label The tooltip and accessible name.
 * @param {(event: MouseEvent) => unknown} onclick
 * @param {string} [classSelector] Additional classes, as in ".a.b".
 * @returns {HTMLButtonElement}
 */
export function createIconButton(iconName, label, onclick, classSelector = "") {
  const properties = { type: "button", title: label, ariaLabel: label, onclick };
  return createElement(`button.icon-button${classSelector}`, properties, createIcon(iconName));
}

/**
 * Create a span whose text may wrap after each path separator.
 * @param {string} path
 * @returns {HTMLElement}
 */
export function createPathLabel(path) {
  const segments = path.split(/(?<=[/\\])/);
  return createElement(
    "span.user-text",
    segments.map((segment) => [segment, createElement("wbr")]),
  );
}

/**
 * Create the centered message that a view shows when it has no content.
 * @param {string} iconName
 * @param {string} title
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function createEmptyState(iconName, title, ...children) {
  const heading = createElement("h1", title);
  return createElement("div.empty-state", createIcon(iconName), heading, children);
}

/**
 * Create a keydown listener that dispatches by key. It ignores keys that are typed into a field,
 * pressed with Ctrl, Meta or Alt, or pressed in a dialog that does not own the listener.
 * @param {Record<string, Function>} handlersByKey By `KeyboardEvent.key`, letters in lower case.
 * @returns {(event: KeyboardEvent) => void}
 */
export function createShortcutListener(handlersByKey) {
  return (event) => {
    const handler = handlersByKey[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    const isTyping = event.target.matches("input:not([type=checkbox]), select");
    const isBehindDialog =
      event.target.closest("dialog") && !event.currentTarget.matches?.("dialog");
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (!handler || isTyping || isBehindDialog || hasModifier) return;
    event.preventDefault();
    handler(event);
  };
}
