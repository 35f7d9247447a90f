async function requestJson(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error("The server is unreachable: run `facecli review` again.");
  }
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? `HTTP status ${response.status}`);
  return body;
}

export function getJson(path, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value !== null);
  return requestJson(`/api/${path}?${new URLSearchParams(entries)}`);
}

export function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return requestJson(`/api/${path}`, { method: "POST", headers, body: JSON.stringify(body) });
}
