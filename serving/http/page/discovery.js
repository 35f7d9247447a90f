// Expansion of dropped directories into image files, by the server's discovery rules.

import { fetchJson } from "./api.js";

// Call this during the drop event: afterwards, the browser empties `dataTransfer`.
export function listDroppedItems(dataTransfer) {
  return [...dataTransfer.items]
    .filter((item) => item.kind === "file")
    .map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
}

// Yield { name, file } for each image, or { name, error } for an unreadable or empty directory.
export async function* findImages(items) {
  for (const { entry, file } of items) {
    if (!entry?.isDirectory) {
      yield { name: file.name, file };
      continue;
    }
    try {
      let isEmpty = true;
      for await (const image of walkDirectory(entry, await fetchJson("page/discovery.json"))) {
        isEmpty = false;
        yield image;
      }
      if (isEmpty) yield { name: entry.name, error: "The directory contains no images." };
    } catch (error) {
      yield { name: entry.name, error: error.message };
    }
  }
}

async function* walkDirectory(directory, rules) {
  for (const entry of await readEntries(directory)) {
    const lowercaseName = entry.name.toLowerCase();
    if (lowercaseName.startsWith(".") || rules.ignoredNames.includes(lowercaseName)) continue;
    const name = entry.fullPath.slice(1);
    try {
      if (entry.isDirectory) {
        yield* walkDirectory(entry, rules);
      } else if (rules.suffixes.some((suffix) => lowercaseName.endsWith(suffix))) {
        yield { name, file: await new Promise((resolve, reject) => entry.file(resolve, reject)) };
      }
    } catch (error) {
      yield { name, error: error.message };
    }
  }
}

async function readEntries(directory) {
  const reader = directory.createReader();
  const entries = [];
  // Chromium returns at most 100 entries per call.
  for (;;) {
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return entries.sort((a, b) => a.name.localeCompare(b.name));
    entries.push(...batch);
  }
}
