import { getJson, postJson } from "./api.js";
import { openLabelDialog, openMergeDialog, openPreviewDialog } from "./dialogs.js";
import { formatCount, getElement } from "./dom.js";
import { Grid } from "./grid.js";
import { renderActions, renderError, renderHeading, renderNavigation, renderStatus } from "./render.js";
import { UNCLUSTERED, VIEWS } from "./views.js";

const POLL_INTERVAL_MS = 500;

let view = Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "clusters";
let page = null;
let requestNumber = 0;
let pollTimer = null;
// While the displayed items are being replaced, a decision could apply to unseen ones.
let pendingCount = 0;
const grid = new Grid(getElement("grid"), renderScope, showPreview);

/** Return the items that an action applies to. Null ids stand for the whole group. */
function getScope() {
  const count = grid.selectedIds.size;
  if (count) return { ids: [...grid.selectedIds], text: `${formatCount(count)} selected` };
  if (VIEWS[view].appliesToGroup && !(view === "clusters" && page.group.id === UNCLUSTERED)) {
    return { ids: null, text: `all ${formatCount(page.group.size)}` };
  }
  return { ids: [grid.currentItem.id], text: "the outlined item" };
}

function renderScope() {
  const scope = page?.group && grid.currentItem && getScope();
  getElement("scope").textContent = scope ? `Applies to ${scope.text}` : "";
  getElement("grid").classList.toggle("outlines-current", scope?.text === "the outlined item");
}

async function trackRequest(request) {
  document.body.ariaBusy = ++pendingCount > 0;
  try {
    return await request();
  } finally {
    document.body.ariaBusy = --pendingCount > 0;
  }
}

/** Show `target`: by default the current group or, if that is gone, the one in its position. */
async function loadPage(target = {}) {
  const nextView = target.view ?? view;
  if (target.view) getElement("filter").value = "";
  const current = { group: page?.group?.id ?? null, index: page?.group?.index ?? 0, offset: page?.offset ?? 0 };
  const position = "offset" in target || !Object.keys(target).length ? current : {};
  const parameters = { ...position, ...target, view: nextView, query: getElement("filter").value };
  const number = ++requestNumber;
  const next = await trackRequest(() => getJson("page", parameters));
  if (number !== requestNumber) return;

  const isSameGroup = nextView === view && next.group?.id === page?.group?.id;
  const isSamePage = isSameGroup && next.offset === page?.offset;
  if (!isSameGroup || next.revision !== page?.revision) grid.selectedIds.clear();
  [view, page] = [nextView, next];
  history.replaceState(null, "", `#${view}`);
  renderNavigation(page, view, navigate);
  renderHeading(page, view);
  renderActions(page, view, runAction);
  grid.showItems(page, view, isSamePage);
  if (!isSamePage) document.querySelector("main").scrollTop = 0;
  if (!document.activeElement.matches("#filter")) grid.focusCurrent();
  showStatus(page);
}

function showStatus(status) {
  renderStatus(status, page);
  clearTimeout(pollTimer);
  if (status.is_saving || status.is_training) pollTimer = setTimeout(reportErrors(pollStatus), POLL_INTERVAL_MS);
}

async function pollStatus() {
  const status = await getJson("status");
  if (pendingCount) return showStatus(status);
  const isStale = status.revision !== page.revision || status.is_training !== page.is_training;
  return isStale ? loadPage() : showStatus(status);
}

function reportErrors(callback) {
  return (...values) => callback(...values).catch((error) => renderError(error.message));
}

const navigate = reportErrors(async (target) => {
  renderError("");
  await loadPage(target);
});

async function sendChange(path, body = {}) {
  if (pendingCount) return;
  renderError("");
  await trackRequest(async () => {
    try {
      const { message } = await postJson(path, { revision: page.revision, ...body });
      getElement("message").textContent = message;
      document.querySelector("dialog[open]")?.close();
    } finally {
      await loadPage();
    }
  });
}

const runAction = reportErrors(async (action) => {
  if (pendingCount || !page.group || page.is_training) return;
  const { ids, text } = getScope();
  // A dialog keeps this revision, so it cannot apply to a group that has changed meanwhile.
  const decision = { revision: page.revision, action, view, group: page.group.id, item_ids: ids };
  const sendDecision = (fields) => sendChange("decisions", { ...decision, ...fields });
  if (action === "label") {
    const item = page.items.find(({ id }) => !ids || ids.includes(id));
    const suggestedLabels = view === "clusters" ? null : item?.suggestion?.labels;
    const labels = item?.labels ?? suggestedLabels ?? [];
    openLabelDialog(page, `Label for ${text}`, labels, (labels) => sendDecision({ labels }));
  } else if (action === "merge") {
    const clusters = await trackRequest(() => getJson("similar-clusters", { group: decision.group }));
    openMergeDialog(page, clusters, (id) => {
      getElement("merge-dialog").close();
      reportErrors(sendDecision)({ target_group: id });
    });
  } else {
    await sendDecision();
  }
});

function showPreview() {
  if (grid.currentItem) openPreviewDialog(page, grid.currentItem);
}

const undoDecision = reportErrors(() => sendChange("undo"));
const startTraining = reportErrors(() => sendChange("train"));
const showHelp = () => getElement("help-dialog").showModal();
const turnPage = (step) => navigate({ offset: Math.max(0, page.offset + step * page.page_size) });
const changeGroup = (step) => navigate({ index: (page.group?.index ?? 0) + step });

const SHORTCUTS = {
  j: () => changeGroup(1),
  k: () => changeGroup(-1),
  ".": () => turnPage(1),
  ",": () => turnPage(-1),
  " ": () => grid.toggleCurrent(),
  a: () => grid.selectPage(),
  escape: () => grid.clearSelection(),
  v: showPreview,
  u: undoDecision,
  r: startTraining,
  "?": showHelp,
  "/": () => getElement("filter").focus(),
  ...Object.fromEntries(Object.keys(VIEWS).map((name, index) => [index + 1, () => navigate({ view: name })])),
};

function findKeyHandler(event) {
  const key = event.key.toLowerCase();
  if (!page || event.altKey || document.querySelector("dialog[open]")) return null;
  if (event.target.matches("input")) return ["enter", "escape"].includes(key) && (() => grid.focusCurrent());
  if (event.ctrlKey || event.metaKey) return key === "z" && undoDecision;
  if (key.startsWith("arrow")) return () => grid.moveByKey(event.key, event.shiftKey);
  if (key === " " && event.target.matches("button, summary")) return null;
  const action = VIEWS[view].actions.find(([, actionKey]) => actionKey === key);
  // A held key would otherwise decide one group after another.
  return action ? () => event.repeat || runAction(action[0]) : SHORTCUTS[key];
}

document.addEventListener("keydown", (event) => {
  const handleKey = findKeyHandler(event);
  if (!handleKey) return;
  event.preventDefault();
  handleKey();
});
getElement("undo").onclick = undoDecision;
getElement("train").onclick = startTraining;
getElement("help").onclick = showHelp;
getElement("previous-page").onclick = () => turnPage(-1);
getElement("next-page").onclick = () => turnPage(1);
getElement("filter").oninput = () => navigate({ index: 0 });
navigate();
