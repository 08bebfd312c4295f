// A model's pipeline as a graph, with the mean time that a request spends in each step.

import { html, redraw, section, svg } from "./dom.js";
import { duration } from "./format.js";
import { WINDOW_S } from "./traffic.js";

export function pipelineView() {
  const [note, graph] = [html("span", { class: "muted" }), html("div", { class: "card scrolls" })];
  return {
    element: section("Pipeline", note, graph),
    update({ name, version, pipeline }, traffic) {
      const recent = traffic.recent(WINDOW_S).where({ model: name, version });
      const busy = recent.sum("step_seconds_count") > 0;
      const samples = busy ? recent : traffic.now.where({ model: name, version });
      const seconds = [samples.mean("queue_seconds"), ...pipeline.map((step) => samples.where({ step: step.name }).mean("step_seconds"))];
      redraw(note, busy ? "Mean time, in the last minute" : "Mean time, since it was loaded", String);
      redraw(graph, [pipeline, seconds], () => draw(placed(pipeline), seconds));
    },
  };
}

/** The queue and then the steps, each a stage after the last that leads to it. `across` runs from 0 to 1. */
function placed(steps) {
  const queue = { name: "queue", waits: true, before: [], stage: 0 };
  const byName = new Map();
  for (const step of steps) {
    const before = step.after.length ? step.after.map((name) => byName.get(name)) : [queue];
    byName.set(step.name, { ...step, before, stage: 1 + Math.max(...before.map((node) => node.stage)) });
  }
  const nodes = [queue, ...byName.values()];
  const beside = (node) => nodes.filter((other) => other.stage === node.stage);
  const [stages, lanes] = [1 + Math.max(...nodes.map((node) => node.stage)), Math.max(...nodes.map((node) => beside(node).length))];
  for (const node of nodes) {
    node.along = (node.stage + 0.5) / stages;
    node.across = 0.5 + (beside(node).indexOf(node) - (beside(node).length - 1) / 2) / lanes;
  }
  return { nodes, stages, lanes };
}

function draw({ nodes, stages, lanes }, seconds) {
  const total = seconds.reduce((sum, value) => sum + (value || 0), 0);
  const edges = nodes.flatMap((node) => node.before.map((from) => svg("path", { d: curve(from, node, lanes) })));
  return html(
    "div",
    { class: "graph", "--stages": stages, "--lanes": lanes },
    svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" }, edges),
    html("ol", {}, nodes.map((node, index) => box(node, seconds[index], total))),
  );
}

/** From centre to centre, behind the boxes. An edge that skips a stage bows around it. */
function curve(from, to, lanes) {
  const bow = to.stage - from.stage > 1 ? 0.66 / lanes : 0;
  const middle = (from.along + to.along) / 2;
  const [leave, arrive] = bow ? [from.along, to.along] : [middle, middle];
  return `M${from.along},${from.across}C${leave},${from.across + bow} ${arrive},${to.across + bow} ${to.along},${to.across}`;
}

function box(node, seconds, total) {
  const title = node.waits ? "Waiting for a worker" : `${node.name}: the op ${node.op}, after ${node.before.map((from) => from.name).join(" and ")}`;
  return html(
    "li",
    { class: node.waits && "waits", title, "--along": node.along, "--across": node.across },
    html("code", {}, node.name),
    html("strong", {}, duration(seconds)),
    html("span", { class: "bar", "--share": seconds / total || 0 }),
  );
}
