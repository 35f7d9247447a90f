export const getElement = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so labels and file names are never markup. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const formatCount = (count) => count.toLocaleString("en");
export const formatLabels = (labels) => labels.join("; ") || "(none)";

export function createThumbnail(generation, itemId, alt = "") {
  const src = `/items/${generation}/${itemId}/thumbnail`;
  return createElement("img", { loading: "lazy", fetchPriority: "low", draggable: false, alt, src });
}

/** Make `keys` the children of `parent`, reusing elements so that their images do not reload. */
export function updateChildren(parent, keys, createChild) {
  const previous = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = keys.map((key, index) => previous.get(key) ?? createChild(index));
  children.forEach((child, index) => (child.dataset.key = keys[index]));
  parent.replaceChildren(...children);
  return children;
}
