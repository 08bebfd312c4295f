// Polls the server, lists its models, and shows the one that the address names.

import { apiKey, call, getJson } from "./api.js";
import { badge, fill, html, redraw } from "./dom.js";
import { number } from "./format.js";
import { current, link, modelView } from "./model.js";
import { HEADLINE_S, requestRate } from "./plots.js";
import { Traffic } from "./traffic.js";

// The server's work for each reading grows with its models, so with many of them the readings come less often.
const POLL_MS = { least: 1000, perModel: 100, most: 10_000 };

const byId = (id) => document.getElementById(id);
const traffic = new Traffic();
let page = null;
let wake = () => {};

async function refresh() {
  const [status, metrics] = await Promise.all([
    getJson("v1/console/status"),
    call("metrics").then((reply) => reply.text()),
  ]);
  traffic.read(metrics, performance.now() / 1000);
  const models = Map.groupBy(status.models, (model) => model.name);
  const asked = new URLSearchParams(location.hash.slice(1));
  const name = asked.get("model") ?? models.keys().next().value;
  showLocked(false);
  redraw(byId("server"), status.ready, (ready) => (ready ? badge("ready") : badge("loading", "not ready")));
  listModels(models, name);
  await showModel(name, asked.get("version"), models.get(name));
}

function listModels(models, chosen) {
  const nav = byId("models");
  const entry = (name) => html("a", { href: link(name) }, html("span", { class: "name" }, name), html("span"));
  redraw(nav, [...models.keys()], (names) => names.map(entry));
  const recent = traffic.recent(HEADLINE_S);
  [...models].forEach(([model, statuses], index) => {
    const [element, { state }, rate] = [nav.children[index], current(statuses), requestRate(recent.where({ model }))];
    element.className = state;
    element.ariaCurrent = model === chosen ? "page" : null;
    redraw(element.lastChild, state !== "ready" ? state : rate ? `${number(rate)}/s` : "", String);
  });
}

async function showModel(name, version, statuses) {
  const key = JSON.stringify([name, version, Boolean(statuses)]);
  if (page?.key !== key) {
    const absent = name === undefined ? "This server has no models yet." : `This server has no model named “${name}”.`;
    page = { key, ...(statuses ? modelView(name, version) : { element: html("p", { class: "muted" }, absent) }) };
    document.title = statuses ? `${name} · opserve` : "opserve";
  }
  await page.update?.(statuses, traffic);
  if (!page.element.isConnected) fill(byId("model"), page.element);
}

function showLocked(locked) {
  for (const id of ["models", "model"]) byId(id).hidden = locked;
  byId("unlock").hidden = !locked;
  // A link cannot carry the key.
  byId("links").hidden = locked || Boolean(apiKey.get());
  byId("forget").hidden = locked || !apiKey.get();
}

async function askForKey() {
  fill(byId("key-error"), apiKey.get() && "The server refused that key.");
  apiKey.forget();
  showLocked(true);
  redraw(byId("server"), "locked", badge);
  const [form, input] = [byId("unlock"), byId("key")];
  input.focus();
  await new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      if (/^[ -~]+$/.test(input.value.trim())) resolve();
      else fill(byId("key-error"), "A key is made of ASCII letters, digits and punctuation.");
    };
  });
  apiKey.set(input.value.trim());
  form.reset();
}

function showOutage(failure) {
  redraw(byId("outage"), failure ? `Not up to date: ${failure.message}. Trying again.` : "", (text) => text || null);
  if (failure) redraw(byId("server"), "no answer", (text) => badge("failed", text));
}

addEventListener("hashchange", () => wake());
byId("forget").addEventListener("click", () => {
  apiKey.forget();
  location.reload();
});

for (;;) {
  const waitMs = Math.min(Math.max(POLL_MS.least, POLL_MS.perModel * byId("models").children.length), POLL_MS.most);
  const due = new Promise((resolve) => setTimeout((wake = resolve), waitMs));
  const failure = await refresh().catch((failure) => failure);
  const locked = failure?.status === 401;
  showOutage(locked ? null : failure);
  await (locked ? askForKey() : due);
  // A tab that is out of sight gets no frames, and so asks nothing.
  await new Promise(requestAnimationFrame);
}
