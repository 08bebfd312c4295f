// The page of one model.

import { getJson, modelPath } from "./api.js";
import { chatView } from "./chat.js";
import { badge, fill, html, redraw, section, switcher } from "./dom.js";
import { formView } from "./form.js";
import { bytes, counted, shape } from "./format.js";
import { pipelineView } from "./pipeline.js";
import { plotsView } from "./plots.js";

export const link = (model, version) => `#${new URLSearchParams(version ? { model, version } : { model })}`;

/** Of a model's statuses, that of the version that a request would get. */
export const current = (statuses) => statuses.findLast((status) => status.state === "ready") ?? statuses.at(-1);

/** With no `pinned` version, it follows the newest. */
export function modelView(name, pinned) {
  const [title, facts, faults, trial, signature] = ["title", "facts", "", "", ""].map((kind) =>
    html("div", { class: kind }),
  );
  const [plots, pipeline] = [plotsView(name), pipelineView()];
  const loaded = html("div", { hidden: true }, pipeline.element, trial, signature);
  let signatureId;
  return {
    element: html("article", {}, title, facts, faults, plots.element, loaded),
    async update(statuses, traffic) {
      const shown = pinned ? statuses.find((status) => status.version === pinned) : current(statuses);
      const model =
        shown?.state === "ready" ? await getJson(`${modelPath(name, "metadata")}?version=${shown.version}`) : null;
      // What was typed into the form survives a reload that keeps the signature.
      if (model && model.signature_id !== signatureId) {
        const example = await getJson(
          `v1/console/example?${new URLSearchParams({ model: name, version: model.version })}`,
        );
        fill(trial, trialSection(model, pinned, example, shown === current(statuses)));
        fill(signature, signatureSection(model));
        signatureId = model.signature_id;
      }
      redraw(title, statuses, () => [
        html("h1", {}, name),
        shown && badge(shown.state),
        versionLinks(name, statuses, shown),
      ]);
      redraw(faults, statuses, () => faultNotes(statuses, shown, pinned));
      redraw(facts, model ? factsOf(model, traffic.now.where({ model: name, version: model.version })) : [], factList);
      plots.update(traffic);
      if (model) pipeline.update(model, traffic);
      loaded.hidden = !model;
    },
  };
}

function versionLinks(name, statuses, shown) {
  const one = ({ version, state }) =>
    html(
      "a",
      { href: link(name, version), "aria-current": version === shown?.version && "true" },
      `Version ${version}`,
      state !== "ready" && ` (${state})`,
    );
  return html(
    "nav",
    { class: "versions", "aria-label": "Versions" },
    statuses.filter((status) => status.version).map(one),
  );
}

function faultNotes(statuses, shown, pinned) {
  const faults = statuses
    .filter((status) => status.error)
    .map(({ version, error }) => (version ? `Version ${version}: ${error}` : error));
  return [...(shown ? [] : [`Version ${pinned} is not loaded.`]), ...faults].map((text) =>
    html("p", { class: "error" }, text),
  );
}

function factsOf(model, now) {
  const batching = model.merges_callers ? "callers are merged" : "callers run apart";
  return [
    ["Device", `${model.device}, ${model.precision}`],
    ["Model memory", bytes(model.memory_bytes)],
    ["Worker memory", bytes(now.sum("worker_memory_bytes"))],
    model.slots
      ? ["Batching", `up to ${counted(model.slots, "request")}`, model.cache]
      : ["Batching", batching, model.batching],
  ];
}

const factList = (facts) =>
  html(
    "dl",
    {},
    facts.map(([term, text, title]) => html("div", { title }, html("dt", {}, term), html("dd", {}, text))),
  );

/** OpenAI's API cannot name a version, so only the newest offers a chat. */
function trialSection(model, pinned, example, isNewest) {
  const form = formView(model, pinned, example);
  const chats = isNewest && model.slots && model.inputs.some((spec) => spec.name === "messages");
  if (!chats) return section("Try it", null, form);
  const views = { Chat: chatView(model.name, JSON.parse(example.feed.messages)[0].content), Tensors: form };
  const holder = html("div", {}, views.Chat);
  return section(
    "Try it",
    switcher("Kind of request", Object.keys(views), (name) => fill(holder, views[name])),
    holder,
  );
}

function signatureSection({ inputs, outputs, undeclared_outputs: undeclared }) {
  const note = html(
    "span",
    { class: "muted" },
    `-1 is any size${undeclared ? ". An op may give other outputs too" : ""}`,
  );
  return section(
    "Signature",
    note,
    html("div", { class: "halves" }, tensorTable("Input", inputs), tensorTable("Output", outputs)),
  );
}

function tensorTable(role, specs) {
  const head = html(
    "tr",
    {},
    [role, "Type", "Shape", specs.some(notes) && "Notes"].map((text) => html("th", {}, text)),
  );
  const row = (spec) =>
    html(
      "tr",
      {},
      [spec.name, spec.dtype, shape(spec.shape)].map((text) => html("td", {}, html("code", {}, text))),
      html("td", {}, notes(spec)),
    );
  return html(
    "div",
    { class: "card scrolls" },
    html("table", { "aria-label": `${role}s` }, html("thead", {}, head), html("tbody", {}, specs.map(row))),
  );
}

function notes({ optional, id_limit: limit, base64, labels }) {
  const all = [
    optional && "optional",
    limit && `ids below ${limit}`,
    base64 && "a file in base64",
    labels.length && counted(labels.length, "label"),
  ];
  return all.filter(Boolean).join(", ");
}
