// Requests to the server, with an inactivity timeout, cancellation and retries on overload.

const IDLE_TIMEOUT_SECONDS = 60;
const MAX_OVERLOAD_ATTEMPTS = 5;

let apiKey = ""; // never written to browser storage

export class UnauthorizedError extends Error {}

export function setApiKey(value) {
  apiKey = value;
}

export async function fetchJson(path) {
  return parseResponse(await sendRequest("GET", path));
}

export async function predictFile(file, signal) {
  for (let attempt = 1; ; attempt++) {
    const request = await sendRequest("POST", "predict?preview=true", file, signal);
    if (request.status !== 503 || attempt === MAX_OVERLOAD_ATTEMPTS) {
      return { ...parseResponse(request), version: request.getResponseHeader("X-Model-Version") };
    }
    await waitForRetry(Number(request.getResponseHeader("Retry-After")) || 1, signal);
  }
}

// XMLHttpRequest reports upload progress, so a slow upload is distinguishable from a stalled one.
function sendRequest(method, path, body, signal) {
  signal?.throwIfAborted();
  const { promise, resolve, reject } = Promise.withResolvers();
  const request = new XMLHttpRequest();
  let timer;
  const abortRequest = (error) => {
    reject(error);
    request.abort();
  };
  const restartTimer = () => {
    clearTimeout(timer);
    const error = new Error(`Request timed out after ${IDLE_TIMEOUT_SECONDS} s without progress.`);
    timer = setTimeout(abortRequest, IDLE_TIMEOUT_SECONDS * 1000, error);
  };
  request.open(method, path);
  request.responseType = "json";
  if (apiKey) request.setRequestHeader("Authorization", `Bearer ${apiKey}`);
  request.onprogress = request.upload.onprogress = restartTimer;
  request.onload = () => resolve(request);
  request.onerror = () => reject(new Error(`${method} ${path} failed: network or file read error.`));
  signal?.addEventListener("abort", () => abortRequest(signal.reason));
  restartTimer();
  request.send(body);
  return promise.finally(() => clearTimeout(timer));
}

function parseResponse({ status, response }) {
  if (status === 401) throw new UnauthorizedError(apiKey ? "Invalid API key." : "");
  if (status === 200 && response) return response;
  throw new Error(response?.error ?? `Expected a JSON response, got HTTP ${status} without one.`);
}

function waitForRetry(seconds, signal) {
  return new Promise((resolve, reject) => {
    setTimeout(resolve, seconds * 1000);
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}
