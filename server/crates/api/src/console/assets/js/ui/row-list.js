// A virtualized list: only the visible rows are in the DOM.

import { h, reconcileChildren } from "./dom.js";

const ROW_HEIGHT = 28;
const OVERSCAN_ROWS = 6;
/** Browsers limit an element's height to about twice this. Longer lists scale the scroll offset. */
const MAX_HEIGHT = 8_000_000;

/** @template Item */
export class RowList {
  /** @type {Item[]} */
  #items = [];
  /** @type {Item | undefined} */
  #selected;
  #rows = h("div.rows");
  #spacer = h("div.spacer", this.#rows);
  #name;
  #renderCells;
  #onSelect;
  /**
   * Called with the visible items, before they are rendered.
   * @type {((items: Item[]) => void) | undefined}
   */
  onRangeChange;

  /**
   * @param {string} name
   * @param {(item: Item) => import("./dom.js").Child[]} renderCells
   * @param {(item: Item) => void} onSelect
   */
  constructor(name, renderCells, onSelect) {
    this.#name = name;
    this.#renderCells = renderCells;
    this.#onSelect = onSelect;
    this.element = h("div.row-list", this.#spacer, {
      role: "listbox",
      "aria-label": name,
      tabindex: 0,
      "data-row": true,
      "--row-height": `${ROW_HEIGHT}px`,
      onscroll: () => this.#draw(),
      onkeydown: (event) => this.#onKey(event),
      // A row may be replaced before `mouseup`, which would suppress `click`.
      onmousedown: (event) =>
        this.#selectIndex(Number(event.target.closest("[data-id]")?.dataset.id)),
    });
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  /** @param {Item[]} items */
  show(items) {
    this.#items = items;
    this.#spacer.style.height = `${Math.min(MAX_HEIGHT, items.length * ROW_HEIGHT)}px`;
    this.#draw();
  }

  /**
   * Selects `item`, and scrolls to it.
   * @param {Item | undefined} item
   */
  select(item) {
    this.#selected = item;
    const top = item === undefined ? -1 : this.#items.indexOf(item) * ROW_HEIGHT;
    if (top >= 0) {
      const [scale, { scrollTop, clientHeight }] = [this.#getScrollScale(), this.element];
      const minScrollTop = Math.ceil((top + ROW_HEIGHT - clientHeight) / scale);
      this.element.scrollTop = Math.min(top / scale, Math.max(scrollTop, minScrollTop));
    }
    this.#draw();
  }

  /** How far the rows move for each pixel of scrolling. */
  #getScrollScale() {
    const { clientHeight } = this.element;
    return Math.max(
      1,
      (this.#items.length * ROW_HEIGHT - clientHeight) / (MAX_HEIGHT - clientHeight),
    );
  }

  #draw() {
    const { scrollTop, clientHeight } = this.element;
    const top = scrollTop * this.#getScrollScale();
    const visibleRange = [
      Math.floor(top / ROW_HEIGHT),
      Math.ceil((top + clientHeight) / ROW_HEIGHT),
    ];
    const [first, end] = [
      Math.max(0, visibleRange[0] - OVERSCAN_ROWS),
      visibleRange[1] + OVERSCAN_ROWS,
    ];
    this.onRangeChange?.(this.#items.slice(...visibleRange));
    this.element.removeAttribute("aria-activedescendant");
    const rows = this.#items.slice(first, end).map((item, offset) => {
      const [index, isSelected] = [first + offset, item === this.#selected];
      const id = `${this.#name}-${index}`;
      if (isSelected) this.element.setAttribute("aria-activedescendant", id);
      const ariaAttributes = { id, role: "option", "aria-selected": String(isSelected) };
      return h("div.row", { ...ariaAttributes, "data-id": index }, ...this.#renderCells(item));
    });
    this.#rows.style.translate = `0 ${scrollTop - top + first * ROW_HEIGHT}px`;
    reconcileChildren(this.#rows, rows);
  }

  /** @param {number} index */
  #selectIndex(index) {
    const item = this.#items[index];
    if (item === undefined) return;
    this.#onSelect(item);
    this.select(item);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const selectedIndex = this.#selected === undefined ? -1 : this.#items.indexOf(this.#selected);
    const rowsPerPage = Math.floor(this.element.clientHeight / ROW_HEIGHT);
    /** @type {Record<string, number | undefined>} */
    const steps = {
      ArrowDown: 1,
      j: 1,
      ArrowUp: -1,
      k: -1,
      PageDown: rowsPerPage,
      PageUp: -rowsPerPage,
      End: Infinity,
      Home: -Infinity,
    };
    const step = steps[event.key];
    if (step === undefined || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    this.#selectIndex(Math.max(0, Math.min(this.#items.length - 1, selectedIndex + step)));
  }
}
