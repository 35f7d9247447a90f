import { createElement, createThumbnail, formatCount, getElement } from "./dom.js";
import { formatGroup } from "./views.js";

const MAX_LABEL_BUTTONS = 100;

for (const button of document.querySelectorAll("[data-close]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}

/** The dialog stays open, with the message, if `saveLabels` rejects. */
export function openLabelDialog(page, title, initialLabels, saveLabels) {
  const dialog = getElement("label-dialog");
  const input = getElement("label-input");
  const parseLabels = () =>
    page.is_multi_label
      ? input.value.split(";").map((label) => label.trim()).filter((label) => label && label !== "(none)")
      : [input.value];
  const choices = (page.is_multi_label ? page.labels.slice(0, MAX_LABEL_BUTTONS) : []).map((label) =>
    createElement("button", { type: "button", onclick: () => toggleLabel(label) }, label),
  );
  const renderChoices = () => {
    for (const button of choices) button.ariaPressed = parseLabels().includes(button.textContent);
  };
  const toggleLabel = (label) => {
    const labels = new Set(parseLabels());
    if (!labels.delete(label)) labels.add(label);
    input.value = [...labels].join("; ");
    renderChoices();
  };

  getElement("label-title").textContent = title;
  getElement("label-error").textContent = "";
  getElement("label-hint").textContent = page.is_multi_label
    ? "List every label that applies, separated by semicolons. Leave it empty if none does."
    : "An existing name adds to that label.";
  getElement("known-labels").replaceChildren(...page.labels.map((label) => new Option(label)));
  getElement("label-choices").replaceChildren(...choices);
  input.value = initialLabels.join("; ");
  input.oninput = renderChoices;
  renderChoices();
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    try {
      await saveLabels(parseLabels());
    } catch (error) {
      getElement("label-error").textContent = error.message;
    }
  };
  dialog.showModal();
  input.select();
}

export function openMergeDialog(page, clusters, mergeInto) {
  const buttons = clusters.map((cluster) =>
    createElement(
      "button",
      { className: "group", onclick: () => mergeInto(cluster.id) },
      ...cluster.covers.map((id) => createThumbnail(page.generation, id)),
      createElement("span", {}, formatGroup("clusters", cluster.id)),
      createElement("span", { className: "count" }, formatCount(cluster.size)),
    ),
  );
  getElement("merge-choices").replaceChildren(...(buttons.length ? buttons : ["There is no other cluster."]));
  getElement("merge-dialog").onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (step) buttons[buttons.indexOf(document.activeElement) + step]?.focus();
  };
  getElement("merge-dialog").showModal();
}

export function openPreviewDialog(page, item) {
  getElement("preview-title").textContent = item.name;
  getElement("preview").removeAttribute("src");
  getElement("preview").src = `/items/${page.generation}/${item.id}/preview`;
  getElement("preview-dialog").showModal();
}
