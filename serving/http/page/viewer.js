// The full-window, zoomable view of one result.

import { getElement } from "./dom.js";
import { Figure } from "./figure.js";

const ZOOM_STEP = 1.25;
const MAX_ZOOM = 32;

const viewport = getElement("viewport");
let figure;
let fitWidth;
let zoom;

// Keep the center of the viewport fixed, and return the number of hidden tags.
function setZoom(value) {
  const centerX = (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth;
  const centerY = (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight;
  zoom = Math.max(1, Math.min(value, MAX_ZOOM));
  figure.element.style.width = `${fitWidth * zoom}px`;
  viewport.scrollTo(
    centerX * viewport.scrollWidth - viewport.clientWidth / 2,
    centerY * viewport.scrollHeight - viewport.clientHeight / 2,
  );
  return figure.layOutTags();
}

// Open at the smallest zoom that shows every tag.
export function openViewer(name, preview, predictions) {
  const formatTag = ({ label }, number) => (label === null ? number : `${number} ${label}`);
  figure = new Figure(name, preview, predictions, formatTag);
  getElement("viewer-title").textContent = name;
  viewport.replaceChildren();
  getElement("viewer").showModal();
  const [width, height] = preview.full_size;
  fitWidth = Math.floor(Math.min(viewport.clientWidth, (viewport.clientHeight * width) / height));
  viewport.append(figure.element);
  let hiddenCount = setZoom(1);
  while (hiddenCount && zoom < MAX_ZOOM) hiddenCount = setZoom(zoom * ZOOM_STEP);
}

getElement("zoom-in").addEventListener("click", () => setZoom(zoom * ZOOM_STEP));
getElement("zoom-out").addEventListener("click", () => setZoom(zoom / ZOOM_STEP));
getElement("close-viewer").addEventListener("click", () => getElement("viewer").close());
