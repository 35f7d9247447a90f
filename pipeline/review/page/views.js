// An action is [name in the API, key, button text]. With nothing selected, it applies to the
// whole group if `appliesToGroup` is set, and otherwise to the current item.
export const VIEWS = {
  clusters: {
    title: "Clusters",
    appliesToGroup: true,
    hint: "The least typical items come first. Split off any that do not belong, then name the rest.",
    getEmptyHint: () => "No unrecognized items remain.",
    actions: [["label", "n", "Name"], ["merge", "m", "Merge"], ["split", "s", "Split"], ["dismiss", "x", "Dismiss"]],
  },
  predictions: {
    title: "Predictions",
    appliesToGroup: true,
    hint: "The least certain items come first. Correct any errors, then confirm the rest.",
    getEmptyHint: (page) => (page.has_model ? "No predictions remain." : "Label some clusters, then retrain."),
    actions: [["confirm", "c", "Confirm"], ["label", "n", "Correct"], ["split", "s", "Reject"], ["dismiss", "x", "Dismiss"]],
  },
  next: {
    title: "Label next",
    hint: "These items are the closest to a decision boundary, and differ from each other.",
    getEmptyHint: (page) => (page.has_model ? "The queue is empty. Retrain for a new one." : "Label some clusters, then retrain."),
    actions: [["confirm", "c", "Confirm"], ["label", "n", "Name"], ["dismiss", "x", "Dismiss"]],
  },
  issues: {
    title: "Issues",
    hint: "The audit suggests another label for these images. The most likely errors come first.",
    getEmptyHint: () => "The last audit has no open label issues.",
    actions: [["confirm", "c", "Accept"], ["label", "n", "Correct"], ["dismiss", "x", "Keep label"]],
  },
  labelled: {
    title: "Labelled",
    appliesToGroup: true,
    hint: "These are in data/. Relabel a whole group to rename it, or to merge it into another.",
    getEmptyHint: () => "No labelled images match.",
    actions: [["label", "n", "Relabel"], ["dismiss", "x", "Remove"]],
  },
};

export const UNCLUSTERED = "unclustered";

export function formatGroup(view, id) {
  if (view === "clusters") return id === UNCLUSTERED ? "Unclustered" : `Cluster ${id.slice(0, 5)}`;
  return VIEWS[view].appliesToGroup ? id : VIEWS[view].title;
}
