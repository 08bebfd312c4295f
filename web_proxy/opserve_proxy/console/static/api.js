// Calls to the server, with the API key if there is one.

import { parseExactly } from "./format.js";

const KEY = "opserve-api-key";
// A server that hangs still accepts connections, and a browser would wait on it for minutes.
const PATIENCE_S = 5;
const BROKEN_OFF = "the connection closed before the answer ended";

export const apiKey = {
  get: () => sessionStorage.getItem(KEY),
  set: (key) => sessionStorage.setItem(KEY, key),
  forget: () => sessionStorage.removeItem(KEY),
};

/** `status` is 0 if no reply came. */
export class Failure extends Error {
  constructor(message, status = 0, requestId = null, reason = null) {
    super(message);
    Object.assign(this, { status, requestId, reason });
  }
}

export const address = (path) => new URL(path, document.baseURI).href;
export const modelPath = (name, action) => `${name.split("/").map(encodeURIComponent).join("/")}/${action}`;

/** For routes that run no model, and so should answer at once. */
export async function getJson(path) {
  const signal = AbortSignal.timeout(PATIENCE_S * 1000);
  try {
    return await readJson(await call(path, null, signal));
  } catch (failure) {
    throw signal.aborted ? new Failure(`the server gave no answer in ${PATIENCE_S} s`) : failure;
  }
}

export async function readJson(reply) {
  const text = await reply.text().catch(() => {
    throw new Failure(BROKEN_OFF);
  });
  return parseExactly(text);
}

/** A GET or, with a `body` of JSON text, a POST. Gives a successful reply, or throws a Failure. */
export async function call(path, body, signal) {
  const headers = new Headers(body ? { "Content-Type": "application/json" } : {});
  if (apiKey.get()) headers.set("Authorization", `Bearer ${apiKey.get()}`);
  const reply = await fetch(address(path), {
    method: body ? "POST" : "GET",
    headers,
    body,
    signal,
    cache: "no-store",
  }).catch(() => {
    throw new Failure("cannot reach the server");
  });
  if (reply.ok) return reply;
  // A reverse proxy's own error is not our JSON.
  const { error } = await reply.json().catch(() => ({}));
  throw new Failure(
    error?.message ?? `the reply was HTTP ${reply.status}`,
    reply.status,
    reply.headers.get("X-Request-Id"),
    error?.reason,
  );
}

/** The objects in a reply of server-sent events, up to OpenAI's end mark. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Failure(BROKEN_OFF);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Failure(event.error.message, reply.status, reply.headers.get("X-Request-Id"));
      yield event;
    }
  }
}
