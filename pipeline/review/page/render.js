import { createElement, createThumbnail, formatCount, getElement, updateChildren } from "./dom.js";
import { VIEWS, formatGroup } from "./views.js";

export function renderError(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}

export function renderStatus(status, page) {
  const state = status.is_training ? "Training…" : status.is_saving ? "Saving…" : "Saved";
  getElement("save-state").textContent = status.error ? "Failed" : state;
  getElement("training").hidden = !status.log.length;
  const result = status.error ? "Training log" : "Training finished. Show the log.";
  getElement("training-step").textContent = status.is_training ? status.log.at(-1) : result;
  getElement("log").textContent = status.log.join("\n");
  getElement("train").disabled = status.is_training;
  getElement("undo").disabled = status.is_training || !page.last_decision;
  getElement("undo").title = page.last_decision ?? "";
  if (status.error) renderError(status.error);
}

export function renderNavigation(page, view, navigate) {
  getElement("project").textContent = page.project;
  const tabs = Object.entries(VIEWS).map(([name, { title }]) =>
    createElement(
      "button",
      { ariaCurrent: name === view, onclick: () => navigate({ view: name }) },
      title,
      createElement("span", { className: "count" }, formatCount(page.counts[name])),
    ),
  );
  getElement("views").replaceChildren(...tabs);

  getElement("sidebar").hidden = !VIEWS[view].appliesToGroup || !page.counts[view];
  getElement("filter").hidden = view === "clusters";
  const keys = page.groups.map((group) => [page.generation, view, group.id, group.cover, group.size].join());
  const buttons = updateChildren(getElement("groups"), keys, (index) => {
    const { id, cover, size } = page.groups[index];
    return createElement(
      "button",
      { className: "group", onclick: () => navigate({ group: id }) },
      createThumbnail(page.generation, cover),
      createElement("span", {}, formatGroup(view, id)),
      createElement("span", { className: "count" }, formatCount(size)),
    );
  });
  buttons.forEach((button, index) => {
    button.ariaCurrent = page.groups[index].id === page.group.id;
    if (button.ariaCurrent === "true") button.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

export function renderHeading(page, view) {
  const { group, offset, page_size: pageSize } = page;
  const position = page.group_count > 1 ? ` (${group.index + 1} of ${formatCount(page.group_count)})` : "";
  const needsLibrary = !page.has_library && !["issues", "labelled"].includes(view);
  const emptyHint = needsLibrary ? "To label new images, run: facecli review PATH" : VIEWS[view].getEmptyHint(page);
  getElement("title").textContent = group ? formatGroup(view, group.id) + position : "Nothing to review";
  getElement("hint").textContent = group ? VIEWS[view].hint : emptyHint;
  getElement("pager").hidden = !group || group.size <= pageSize;
  if (!group) return;
  const end = offset + page.items.length;
  getElement("range").textContent = `${formatCount(offset + 1)} to ${formatCount(end)} of ${formatCount(group.size)}`;
  getElement("previous-page").disabled = offset === 0;
  getElement("next-page").disabled = end === group.size;
}

export function renderActions(page, view, runAction) {
  const buttons = VIEWS[view].actions.map(([action, key, text], index) =>
    createElement(
      "button",
      { className: index ? "" : "primary", disabled: !page.group || page.is_training, onclick: () => runAction(action) },
      text,
      createElement("kbd", { ariaHidden: true }, key.toUpperCase()),
    ),
  );
  getElement("actions").replaceChildren(...buttons);
}
