// DOM helpers. File names and labels are inserted only through textContent.

export const getElement = (id) => document.getElementById(id);

export function cloneTemplate(name) {
  return getElement(`${name}-template`).content.firstElementChild.cloneNode(true);
}

export function createElement(tagName, className, textContent = "") {
  return Object.assign(document.createElement(tagName), { className, textContent });
}
