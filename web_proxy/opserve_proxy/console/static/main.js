// Polls the servers, and shows the model that the address names.

import { apiKey, getJson } from "./api.js";
import { badge, fill, html, redraw } from "./dom.js";
import { listModels } from "./list.js";
import { modelView } from "./model.js";
import { modelsOf, serverState, unconfirmed } from "./status.js";
import { Traffic } from "./traffic.js";

// The server's work for each reading grows with its models, so with many of them the readings come less often.
const POLL_MS = { least: 1000, perModel: 100, most: 10_000 };

const byId = (id) => document.getElementById(id);
const traffic = new Traffic();
// A model's page is kept, with what was typed and said there, while another is shown.
const views = new Map();
let shownView = null;
// The statuses of each model's versions, or null before the first reading.
let models = null;
// The model that is shown while the address names none.
let firstName;
let wake = () => {};

async function refresh() {
  const { servers, time } = await getJson("v1/console/status");
  traffic.read(servers, time);
  models = modelsOf(servers);
  const causes = servers.map((server) => server.error).filter(Boolean);
  showServer(serverState(servers), causes.length > 0 && `The figures leave out a server: ${causes.join("; ")}.`);
  showLocked(false);
}

/** What was last heard stays on the page, but none of it may pass for the present. */
function showOutage({ message }) {
  traffic.interrupt();
  models &&= unconfirmed(models);
  showServer(["failed", "no answer"], `Not up to date: ${message}. Trying again.`);
  if (!byId("unlock").hidden) showKeyError("The server is unreachable, so it has not checked the key yet.");
}

function showServer(state, warning) {
  redraw(byId("server"), state, () => badge(...state));
  redraw(byId("outage"), warning, () => warning);
}

function showModels() {
  if (!models) return;
  const asked = new URLSearchParams(location.hash.slice(1));
  // Showing a model that is unloaded loads it, so only the reader may choose one.
  firstName ??= [...models.keys()].find((name) => models.get(name).some(({ state }) => state !== "unloaded"));
  const name = asked.get("model") ?? (models.has(firstName) ? firstName : (firstName = undefined));
  listModels(byId("models"), models, name, traffic);
  if (models.has(name) && !views.has(name)) views.set(name, modelView(name, traffic));
  const view = models.has(name) ? views.get(name) : null;
  if (view !== shownView) shownView?.leave();
  shownView = view;
  view?.update(models.get(name), asked.get("version"));
  const unchosen = models.size ? "No model is loaded. Choose one to load it." : "This server has no models yet.";
  const absent = name === undefined ? unchosen : `This server has no model named “${name}”.`;
  redraw(byId("model"), [name, absent, Boolean(view)], () => view?.element ?? html("p", { class: "muted" }, absent));
  document.title = view ? `${name} · opserve` : "opserve";
}

function showLocked(locked) {
  for (const id of ["models", "model"]) byId(id).hidden = locked;
  byId("unlock").hidden = !locked;
  // A link cannot carry the key.
  byId("links").hidden = locked || Boolean(apiKey.get());
  byId("forget").hidden = locked || !apiKey.get();
}

const showKeyError = (text) => redraw(byId("key-error"), text, () => text);

function askForKey() {
  showKeyError(apiKey.get() && "The server refused that key.");
  apiKey.forget();
  traffic.interrupt();
  showServer(["locked"], null);
  showLocked(true);
  byId("key").focus();
}

function takeKey(event) {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (!/^[ -~]+$/.test(key)) return showKeyError("A key is made of ASCII letters, digits and punctuation.");
  apiKey.set(key);
  showKeyError(null);
  event.target.reset();
  wake();
}

byId("unlock").addEventListener("submit", takeKey);
byId("forget").addEventListener("click", () => {
  apiKey.forget();
  location.reload();
});
addEventListener("hashchange", showModels);
document.addEventListener("visibilitychange", () => traffic.interrupt());

for (;;) {
  const key = apiKey.get();
  const waitMs = Math.min(Math.max(POLL_MS.least, POLL_MS.perModel * (models?.size ?? 0)), POLL_MS.most);
  const due = new Promise((resolve) => setTimeout((wake = resolve), waitMs));
  const failure = await refresh().catch((failure) => failure);
  // The answer says nothing of a key that was entered since.
  if (key !== apiKey.get()) continue;
  if (failure?.status === 401) {
    askForKey();
    await new Promise((resolve) => (wake = resolve));
    continue;
  }
  if (failure) showOutage(failure);
  showModels();
  await due;
  // A tab that is out of sight gets no frames, and so asks nothing.
  await new Promise(requestAnimationFrame);
}
