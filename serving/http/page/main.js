// The upload queue. It takes images from the file picker, a drop or a paste.

import { UnauthorizedError, fetchJson, predictFile, setApiKey } from "./api.js";
import { Card } from "./card.js";
import { findImages, listDroppedItems } from "./discovery.js";
import { getElement } from "./dom.js";

const MAX_CONCURRENT_UPLOADS = 4;

const queuedCards = new Set();
let cards = [];
let activeUploadCount = 0;
let clearCount = 0;
let isAwaitingKey = false;
let displayedVersion = null;

function promptForKey(message) {
  isAwaitingKey = true;
  getElement("key-form").hidden = false;
  getElement("key").select();
  getElement("key").focus();
  getElement("status").textContent = message;
}

async function showModel() {
  try {
    const { card, device, version } = await fetchJson("model");
    const labelCount = `${card.labels.length} ${card.faces ? "people" : "labels"}`;
    getElement("model").textContent = `${card.candidate} · ${labelCount} · ${device} · version ${version}`;
    displayedVersion = version;
  } catch (error) {
    if (error instanceof UnauthorizedError) promptForKey(error.message);
    else getElement("status").textContent = error.message;
    return;
  }
  if (isAwaitingKey) {
    isAwaitingKey = false;
    getElement("key-form").hidden = true;
    getElement("choose").focus();
    processQueue();
  }
}

function showStatus() {
  getElement("clear").hidden = !cards.length;
  if (isAwaitingKey) return;
  const { done = [], failed, cancelled } = Object.groupBy(cards, (card) => card.state);
  const parts = [`${done.length} of ${cards.length} done`];
  if (failed) parts.push(`${failed.length} failed`);
  if (cancelled) parts.push(`${cancelled.length} cancelled`);
  getElement("status").textContent = cards.length ? parts.join(", ") : "";
}

async function uploadCard(card) {
  const { signal } = card;
  try {
    const { predictions, previews, version } = await predictFile(card.file, signal);
    card.showPredictions(predictions, previews[0]);
    if (version !== displayedVersion) showModel();
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof UnauthorizedError) {
      queuedCards.add(card);
      promptForKey(error.message);
    } else {
      card.showError(error.message);
    }
  }
}

function processQueue() {
  for (const card of queuedCards) {
    if (isAwaitingKey || activeUploadCount === MAX_CONCURRENT_UPLOADS) break;
    queuedCards.delete(card);
    activeUploadCount++;
    uploadCard(card).finally(() => {
      activeUploadCount--;
      processQueue();
    });
  }
  showStatus();
}

function updateQueue(card) {
  if (card.state === "pending") queuedCards.add(card);
  else queuedCards.delete(card);
  processQueue();
}

// `images` is a sync or async iterable of { name, file } or { name, error }.
async function addImages(images) {
  const initialClearCount = clearCount;
  let previousCard;
  for await (const { name, file, error } of images) {
    if (clearCount !== initialClearCount) return;
    const card = new Card(name, file, updateQueue);
    if (error) card.showError(error);
    if (previousCard) previousCard.element.after(card.element);
    else getElement("cards").prepend(card.element);
    previousCard = card;
    cards.push(card);
    updateQueue(card);
  }
}

function addFiles(files) {
  addImages([...files].map((file) => ({ name: file.name, file })));
}

getElement("choose").addEventListener("click", () => getElement("files").click());
getElement("files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = ""; // so that selecting the same file again fires another event
});
getElement("clear").addEventListener("click", () => {
  clearCount++;
  queuedCards.clear();
  for (const card of cards) card.remove();
  cards = [];
  getElement("choose").focus();
  showStatus();
});
getElement("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value.trim());
  showModel();
});
document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  getElement("drop-zone").classList.add("active");
});
document.addEventListener("dragleave", () => getElement("drop-zone").classList.remove("active"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  getElement("drop-zone").classList.remove("active");
  addImages(findImages(listDroppedItems(event.dataTransfer)));
});

showModel();
