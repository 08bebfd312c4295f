// The page of one model.

import { getJson, modelPath } from "./api.js";
import { badge, html, redraw, section } from "./dom.js";
import { bytes, counted, shape } from "./format.js";
import { pipelineView } from "./pipeline.js";
import { GENERATION, plotsView, TRAFFIC } from "./plots.js";
import { rolloutSections } from "./rollout.js";
import { canAnswer, defaultOf, isReady, remarks, versionsOf, versionState } from "./status.js";
import { trialView } from "./trial.js";

export const link = (model, version) => `#${new URLSearchParams(version ? { model, version } : { model })}`;

export function modelView(name, traffic) {
  const [title, facts, faults, rollout, signature] = ["title", "facts", "faults", "", ""].map((kind) =>
    html("div", { class: kind }),
  );
  const plots = [TRAFFIC, GENERATION].map((row) => plotsView(name, row));
  const [pipeline, trial] = [pipelineView(), trialView(name)];
  const watch = html("div", { class: "watch" }, ...plots.map((row) => row.element), pipeline.element);
  // By version: its metadata and example, why they could not be fetched, and whether they are being fetched.
  const [described, failures, fetching] = [new Map(), new Map(), new Set()];
  // With no `pinned` version, the page follows the default.
  let statuses, pinned, description;

  function chosen() {
    const versions = versionsOf(statuses);
    const shown = pinned ? versions.find((status) => status.version === pinned) : defaultOf(versions);
    return { versions, shown };
  }

  async function describe(version) {
    fetching.add(version);
    try {
      const model = await getJson(`${modelPath(name, "metadata")}?version=${version}`);
      const before = described.get(version);
      const example =
        before?.model.signature_id === model.signature_id
          ? before.example
          : await getJson(`v1/console/example?${new URLSearchParams({ model: name, version })}`);
      described.set(version, { model, example });
      failures.delete(version);
    } catch (failure) {
      if (!described.has(version)) failures.set(version, `Cannot describe version ${version}: ${failure.message}`);
    }
    fetching.delete(version);
    draw();
  }

  function draw() {
    const { versions, shown } = chosen();
    redraw(title, [versions, shown], () => [
      html("h1", {}, name),
      shown && badge(...versionState(shown)),
      versionLinks(name, versions, shown),
    ]);
    const trouble = shown ? failures.get(shown.version) : `Version ${pinned} is not loaded.`;
    redraw(faults, [statuses, trouble], () => faultNotes(statuses, trouble));
    redraw(rollout, statuses, rolloutSections);
    for (const row of plots) row.update(traffic);

    // A version that stops answering keeps its form, where a request may be about to show why.
    // One that is still being described borrows the last one's, so that typing and a chat go on.
    description = described.get(shown?.version) ?? (isReady(shown) && !trouble ? description : null);
    for (const part of [facts, pipeline.element, trial.element, signature]) part.hidden = !description;
    if (!description) return trial.leave();
    const { model } = description;
    facts.hidden = !isReady(shown);
    redraw(facts, factsOf(model, traffic.now.where({ model: name, version: model.version })), factList);
    redraw(signature, model.signature_id, () => signatureSection(model));
    pipeline.update(model, traffic);
    trial.update(description, pinned, shown === defaultOf(versions));
  }

  return {
    element: html("article", {}, title, facts, faults, rollout, watch, trial.element, signature),
    leave: trial.leave,
    update(...news) {
      [statuses, pinned] = news;
      const { shown } = chosen();
      // Describing it at each reading would load it again whenever the server had made room for another.
      const isNew = canAnswer(shown) && !described.has(shown.version) && !failures.has(shown.version);
      if ((isReady(shown) || isNew) && !fetching.has(shown.version)) describe(shown.version);
      draw();
    },
  };
}

function versionLinks(name, versions, shown) {
  const one = (status) => {
    const [tone, words] = versionState(status);
    const role = versions.length > 1 && (status.label || (status.default && "default"));
    const marks = [role, tone !== "ready" && words].filter(Boolean);
    return html(
      "a",
      { href: link(name, status.version), "aria-current": status === shown && "true" },
      `Version ${status.version}`,
      marks.length > 0 && ` (${marks.join(", ")})`,
    );
  };
  return html(
    "nav",
    { class: "versions", "aria-label": "Versions" },
    versions.filter((status) => status.version).map(one),
  );
}

function faultNotes(statuses, trouble) {
  return [
    [trouble, ...remarks(statuses, "error")].map((text) => text && html("p", { class: "error" }, text)),
    remarks(statuses, "note").map((text) => html("p", { class: "notice" }, text)),
  ];
}

function factsOf(model, now) {
  const batching = model.merges_callers ? "callers are merged" : "callers run separately";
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

function notes({ optional, nullable, id_limit: limit, base64, labels }) {
  const all = [
    optional && "optional",
    nullable && "null for a missing value",
    limit && `ids below ${limit}`,
    base64 && "a file in base64",
    labels.length && counted(labels.length, "label"),
  ];
  return all.filter(Boolean).join(", ");
}
