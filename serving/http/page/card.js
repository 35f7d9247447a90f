// The card of one image: its upload state, its preview and its predictions.

import { cloneTemplate, createElement } from "./dom.js";
import { Figure } from "./figure.js";
import { openViewer } from "./viewer.js";

const STATUS_TITLES = { unknown: "Unknown", no_face: "No face detected" };
const MIN_PREVIEW_SIDE = 160;
const MAX_PREVIEW_HEIGHT = 352;

function createScoreElement({ label, confidence }) {
  const element = cloneTemplate("score");
  element.querySelector("bdi").textContent = element.title = label;
  Object.assign(element.querySelector("meter"), { value: confidence, ariaLabel: label });
  element.querySelector(".percent").textContent = `${(confidence * 100).toFixed(1)}%`;
  return element;
}

function createPredictionElement({ status, label, confidence, box, top }, index, predictions) {
  const element = cloneTemplate("prediction");
  element.classList.add(status);
  element.querySelector(".number").textContent = box ? index + 1 : "";
  element.querySelector("bdi").textContent = label ?? STATUS_TITLES[status];
  // Probabilities sum to 1 even for an unknown input, so those are collapsed by default.
  const container = status === "unknown" ? element.appendChild(cloneTemplate("nearest")) : element;
  // The predictions of a multi-label model share one ranking, so each shows only its own score.
  const isOneOfSeveralLabels = !box && label && (predictions.length > 1 || label !== top[0].label);
  const scores = isOneOfSeveralLabels ? [{ label, confidence }] : top;
  container.append(...scores.map(createScoreElement));
  return element;
}

// Highlight a face's box and its prediction together. Clicking the box scrolls to the prediction.
function linkFace({ box, tag }, predictionElement) {
  const elements = [box, tag, predictionElement];
  const setHighlight = (isActive) => {
    for (const element of elements) element.classList.toggle("highlighted", isActive);
  };
  for (const element of elements) {
    element.addEventListener("pointerenter", () => setHighlight(true));
    element.addEventListener("pointerleave", () => setHighlight(false));
  }
  box.addEventListener("click", () => predictionElement.scrollIntoView({ block: "nearest" }));
}

export class Card {
  element = cloneTemplate("card");
  state; // "pending", "done", "failed" or "cancelled"
  #abortController;
  #resizeObserver;

  // `onChange` is called when the user cancels or retries the upload.
  constructor(name, file, onChange) {
    Object.assign(this, { name, file });
    this.#query("h2 bdi").textContent = name;
    this.#query(".cancel").addEventListener("click", () => {
      this.#abortController.abort();
      this.#setState("cancelled", createElement("p", "note", "Cancelled."));
      this.#query(".retry").focus();
      onChange(this);
    });
    this.#query(".retry").addEventListener("click", () => {
      this.#showPending();
      this.#query(".cancel").focus();
      onChange(this);
    });
    this.#showPending();
  }

  get signal() {
    return this.#abortController.signal;
  }

  showPredictions(predictions, preview) {
    const predictionElements = predictions.map(createPredictionElement);
    this.#setState("done", ...predictionElements);
    if (!preview) return;
    const figure = new Figure(this.name, preview, predictions, (_, number) => number);
    for (const face of figure.faces) linkFace(face, predictionElements[face.index]);
    const [width, height] = preview.full_size;
    const upscale = Math.max(1, MIN_PREVIEW_SIDE / Math.max(width, height));
    const scale = Math.min(upscale, MAX_PREVIEW_HEIGHT / height);
    figure.element.style.width = `min(100%, ${width * scale}px)`;
    this.#query(".preview").append(figure.element);
    this.#query(".preview").hidden = this.#query(".enlarge").hidden = false;
    this.#query(".enlarge").addEventListener("click", () => openViewer(this.name, preview, predictions));
    this.#resizeObserver = new ResizeObserver(() => {
      const hiddenCount = figure.layOutTags();
      Object.assign(this.#query(".hidden-tags"), {
        hidden: !hiddenCount,
        textContent: `Enlarge to see ${hiddenCount} more of the ${figure.faces.length} face numbers.`,
      });
    });
    this.#resizeObserver.observe(figure.element);
  }

  showError(message) {
    this.#setState("failed", createElement("p", "error", message));
  }

  remove() {
    this.#abortController.abort();
    this.#resizeObserver?.disconnect();
    this.element.remove();
  }

  #showPending() {
    this.#abortController = new AbortController();
    this.#setState("pending", createElement("p", "note", "Processing…"));
  }

  #setState(state, ...children) {
    this.state = state;
    this.element.ariaBusy = state === "pending";
    this.#query(".cancel").hidden = state !== "pending";
    this.#query(".retry").hidden = !this.file || state === "pending" || state === "done";
    this.#query(".predictions").replaceChildren(...children);
  }

  #query(selector) {
    return this.element.querySelector(selector);
  }
}
