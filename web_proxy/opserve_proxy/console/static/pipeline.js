// A model's pipeline as a graph, with the mean time that a request spends in each step.

import { html, redraw, section, svg } from "./dom.js";
import { duration } from "./format.js";
import { WINDOW_S } from "./traffic.js";

// How much of its stage a box takes.
const BOX_SHARE = 0.78;
// The characters in one line of the narrowest box. A longer name wraps, since names may differ anywhere.
const COLUMNS = 12;

export function pipelineView() {
  const [note, graph] = [html("span", { class: "muted" }), html("div", { class: "card scrolls" })];
  return {
    element: section("Pipeline", note, graph),
    update({ name, version, pipeline }, traffic) {
      const recent = traffic.recent(WINDOW_S).where({ model: name, version });
      const busy = recent.sum("step_seconds_count") > 0;
      const samples = busy ? recent : traffic.now.where({ model: name, version });
      const seconds = [
        samples.mean("queue_seconds"),
        ...pipeline.map((step) => samples.where({ step: step.name }).mean("step_seconds")),
      ];
      redraw(note, busy ? "Mean time, in the last minute" : "Mean time, since it was loaded", String);
      redraw(graph, [pipeline, seconds], () => draw(placed(pipeline), seconds));
    },
  };
}

/** The queue and then the steps, in stages. `along` and `across` run from 0 to 1. */
function placed(steps) {
  const queue = { name: "queue", waits: true, before: [], stage: 0 };
  const [byName, stages] = [new Map(), [[queue]]];
  const add = (node) => {
    (stages[node.stage] ??= []).push(node);
    return node;
  };
  // An edge that skips a stage takes a lane of its own there, so that it passes behind no box.
  const carried = (node, stage) =>
    node.stage === stage ? node : carried(add({ before: [node], stage: node.stage + 1 }), stage);
  for (const step of steps) {
    const sources = step.after.length ? step.after.map((name) => byName.get(name)) : [queue];
    const last = Math.max(...sources.map((node) => node.stage));
    byName.set(step.name, add({ ...step, before: sources.map((node) => carried(node, last)), stage: last + 1 }));
  }
  const lanes = Math.max(...stages.map((nodes) => nodes.length));
  const pull = (node) => node.before.reduce((sum, from) => sum + from.across, 0) / node.before.length;
  for (const nodes of stages) {
    nodes.sort((a, b) => pull(a) - pull(b));
    nodes.forEach((node, lane) => {
      node.along = (node.stage + 0.5) / stages.length;
      node.across = 0.5 + (lane - (nodes.length - 1) / 2) / lanes;
    });
  }
  return { boxes: [queue, ...byName.values()], stages, lanes };
}

function draw({ boxes, stages, lanes }, seconds) {
  const total = seconds.reduce((sum, value) => sum + (value || 0), 0);
  const edges = stages
    .flat()
    .flatMap((node) => node.before.map((from) => edge(from, node, BOX_SHARE / stages.length / 2)));
  const lines = Math.ceil(Math.max(...boxes.map((node) => node.name.length)) / COLUMNS);
  const sizes = { "--stages": stages.length, "--lanes": lanes, "--lines": lines, "--box-share": BOX_SHARE };
  return html(
    "div",
    { class: "graph", ...sizes },
    svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" }, edges),
    html(
      "ol",
      {},
      boxes.map((node, index) => box(node, seconds[index], total)),
    ),
  );
}

/** Its ends lie under the boxes. It bends in the gap between them, and arrives straight. */
function edge(from, to, halfBox) {
  const [start, end] = [from.along + halfBox, to.along - halfBox * 1.1];
  const middle = (start + end) / 2;
  const bend = `C${middle},${from.across} ${middle},${to.across} ${end},${to.across}`;
  return svg("path", { d: `M${from.along},${from.across}H${start}${bend}H${to.along}` });
}

function box(node, seconds, total) {
  const title = node.waits
    ? "Waiting for a worker"
    : `${node.name}: the op ${node.op}, after ${node.after.join(" and ") || "the queue"}`;
  return html(
    "li",
    { class: node.waits && "waits", title, "--along": node.along, "--across": node.across },
    html("code", {}, node.name),
    html("strong", {}, duration(seconds)),
    html("span", { class: "bar", "--share": seconds / total || 0 }),
  );
}
