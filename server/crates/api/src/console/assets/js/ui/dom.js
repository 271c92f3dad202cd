// Builds elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/**
 * @template {string} Selector
 * @typedef {Selector extends `${infer Tag}.${string}` ? TagElement<Tag> : TagElement<Selector>} SelectorElement
 */
/**
 * @template {string} Tag
 * @typedef {Tag extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[Tag] : HTMLElement} TagElement
 */

/**
 * @param {string} namespace
 * @param {string} selector
 * @param {(Child | Attributes)[]} parts
 */
function createElement(namespace, selector, parts) {
  const [tag, ...classes] = selector.split(".");
  const element = /** @type {HTMLElement} */ (document.createElementNS(namespace, tag));
  element.classList.add(...classes);
  for (const part of parts) {
    if (part instanceof Node) element.append(part);
    else if (typeof part === "string" || typeof part === "number") element.append(String(part));
    else if (part) setAttributes(element, part);
  }
  return element;
}

/**
 * @param {HTMLElement} element
 * @param {Attributes} attributes
 */
function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === undefined || value === false) continue;
    else if (name.startsWith("--")) element.style.setProperty(name, String(value));
    else element.setAttribute(name, value === true ? "" : String(value));
  }
}

/**
 * Creates an element, such as `h("a.link", { href }, "text")`. The attribute `onNAME` is a
 * listener, and `--NAME` is a CSS variable. Convert an object from a log to text before passing it.
 * @template {string} Selector
 * @param {Selector} selector
 * @param {...(Child | Attributes)} parts
 */
export function h(selector, ...parts) {
  return /** @type {SelectorElement<Selector>} */ (
    createElement("http://www.w3.org/1999/xhtml", selector, parts)
  );
}

/**
 * As `h`, for SVG.
 * @param {string} selector
 * @param {...(Child | Attributes)} parts
 * @returns {Element}
 */
export function svg(selector, ...parts) {
  return createElement("http://www.w3.org/2000/svg", selector, parts);
}

/**
 * Sets the `children` of `parent`. Existing children are not reinserted, so they keep their focus
 * and selection.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const retainedChildren = new Set(children);
  for (const child of [...parent.children]) if (!retainedChildren.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/**
 * Like `setChildren`, but a new element replaces the one with its `data-id` only if they differ.
 * The focus moves from a replaced control to its replacement.
 * @param {Element} parent
 * @param {HTMLElement[]} children
 */
export function reconcileChildren(parent, children) {
  const listControls = (/** @type {Element} */ root) => [
    root,
    ...root.querySelectorAll("a, button"),
  ];
  const previousChildren = new Map(
    [...parent.children].map((child) => [child.getAttribute("data-id"), child]),
  );
  /** @type {Element | undefined} */
  let focusTarget;
  const merged = children.map((child) => {
    const previousChild = previousChildren.get(child.getAttribute("data-id"));
    if (previousChild?.isEqualNode(child)) return previousChild;
    if (previousChild?.contains(document.activeElement)) {
      focusTarget =
        listControls(child)[
          listControls(previousChild).findIndex((c) => c === document.activeElement)
        ];
    }
    return child;
  });
  setChildren(parent, merged);
  if (focusTarget instanceof HTMLElement) focusTarget.focus({ preventScroll: true });
}

/**
 * Appends to `node` if it can, which keeps a selection in it.
 * @param {Text} node
 * @param {string} text
 */
export function setText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}
