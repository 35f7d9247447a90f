import { createElement, createThumbnail, formatLabels, updateChildren } from "./dom.js";

/** A page of items, with a current item and a selection that persists across a group's pages. */
export class Grid {
  selectedIds = new Set();
  #items = [];
  #index = 0;
  #element;
  #onChange;

  constructor(element, onChange, onOpen) {
    this.#element = element;
    this.#onChange = onChange;
    const findIndex = (event) => [...element.children].indexOf(event.target.closest(".tile"));
    element.addEventListener("click", (event) => {
      if (findIndex(event) < 0) return;
      this.#moveTo(findIndex(event), event.shiftKey);
      if (!event.shiftKey) this.toggleCurrent();
    });
    element.addEventListener("dblclick", (event) => findIndex(event) >= 0 && onOpen());
  }

  get currentItem() {
    return this.#items[this.#index];
  }

  showItems(page, view, keepsPosition) {
    this.#items = page.items;
    this.#index = keepsPosition ? Math.max(0, Math.min(this.#index, page.items.length - 1)) : 0;
    const keys = page.items.map((item) => `${page.generation}/${view}/${item.id}/${item.labels}`);
    updateChildren(this.#element, keys, (index) => createTile(page, view, page.items[index]));
    this.#render();
  }

  focusCurrent() {
    this.#element.children[this.#index]?.focus();
  }

  moveByKey(key, extendsSelection) {
    const columnCount = getComputedStyle(this.#element).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
    this.#moveTo(Math.max(0, Math.min(this.#index + step, this.#items.length - 1)), extendsSelection);
  }

  toggleCurrent() {
    const id = this.currentItem?.id;
    if (id !== undefined && !this.selectedIds.delete(id)) this.selectedIds.add(id);
    this.#render();
  }

  selectPage() {
    for (const item of this.#items) this.selectedIds.add(item.id);
    this.#render();
  }

  clearSelection() {
    this.selectedIds.clear();
    this.#render();
  }

  #moveTo(index, extendsSelection) {
    const range = this.#items.slice(Math.min(index, this.#index), Math.max(index, this.#index) + 1);
    if (extendsSelection) for (const item of range) this.selectedIds.add(item.id);
    this.#index = index;
    this.#render();
    this.focusCurrent();
  }

  #render() {
    [...this.#element.children].forEach((tile, index) => {
      tile.ariaSelected = this.selectedIds.has(this.#items[index].id);
      tile.ariaCurrent = index === this.#index;
      tile.tabIndex = index === this.#index ? 0 : -1;
    });
    this.#onChange();
  }
}

function createTile(page, view, item) {
  const lines = [];
  if (view === "issues") lines.push(formatLabels(item.labels));
  if (item.suggestion && !["clusters", "labelled"].includes(view)) {
    const labels = formatLabels(item.suggestion.labels);
    const confidence = `${Math.round(100 * item.suggestion.confidence)}%`;
    lines.push(view === "issues" ? `→ ${labels}` : item.suggestion.is_accepted ? `${confidence} ${labels}` : `${labels}?`);
  }
  const fileName = item.name.split("/").at(-1);
  const isGeneratedName = /\d{20}/.test(fileName);
  const caption = createElement(
    "div",
    { className: "caption" },
    ...lines.map((line) => createElement("span", {}, line)),
    createElement("span", { className: "detail" }, isGeneratedName ? "" : fileName),
  );
  const title = [item.name, ...lines].join("\n");
  const image = createThumbnail(page.generation, item.id);
  return createElement("div", { className: "tile", role: "option", title }, image, caption);
}
