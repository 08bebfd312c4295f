// A model's live plots.

import { fill, html, section, svg } from "./dom.js";
import { duration, number, percent } from "./format.js";
import { WINDOW_S } from "./traffic.js";

// The figure above a plot covers this long, so that it holds still enough to read.
export const HEADLINE_S = 5;

export const requestRate = (growth) => growth.rate("requests_total");

function errorRate(growth) {
  const failed = growth.list.filter(
    ({ name, labels }) => name === "requests_total" && !["OK", "CANCELLED"].includes(labels.code),
  );
  return failed.reduce((total, sample) => total + sample.value, 0) / growth.seconds;
}

const timePlot = (title, name) => ({
  title,
  unit: "mean",
  format: duration,
  value: (growth) => growth.mean(name),
  second: { name: "p95", value: (growth) => growth.quantile(name, 0.95) },
});

export const TRAFFIC = {
  heading: "Traffic",
  plots: [
    { title: "Requests", unit: "per second", format: number, value: requestRate },
    timePlot("Latency", "request_seconds"),
    { title: "Errors", unit: "per second", format: number, value: errorRate, tone: "bad" },
    { title: "Batch size", unit: "mean", format: number, value: (growth) => growth.mean("bundle_requests") },
  ],
};

export const GENERATION = {
  heading: "Generation",
  needs: "op_generated_tokens_total",
  plots: [
    {
      title: "Tokens",
      unit: "per second",
      format: number,
      value: (growth) => growth.rate("op_generated_tokens_total"),
      second: { name: "prompt", value: (growth) => growth.rate("op_prompt_tokens_total") },
    },
    timePlot("First token", "op_time_to_first_token_seconds"),
    timePlot("Between tokens", "op_time_between_tokens_seconds"),
    {
      title: "Cache",
      unit: "in use",
      format: percent,
      value: (_, levels) => levels.sum("op_cache_used_tokens") / levels.sum("op_cache_capacity_tokens"),
      second: {
        name: "hits",
        value: (growth) => growth.sum("op_cached_prompt_tokens_total") / growth.sum("op_prompt_tokens_total"),
      },
    },
  ],
};

/** A row of plots. If it `needs` a metric, it stays hidden until the model has reported that one. */
export function plotsView(model, { heading, needs, plots }) {
  const figures = plots.map(({ title }) => html("figure", { class: "card plot", "aria-label": title }));
  const note = html("span", { class: "muted" }, "The last minute");
  const element = section(heading, note, html("div", { class: "plots" }, figures));
  element.hidden = Boolean(needs);
  return {
    element,
    update(traffic) {
      const { end, intervals } = traffic;
      const own = (...readings) => readings.map((samples) => samples.where({ model }));
      const latest = own(traffic.recent(HEADLINE_S), traffic.levels);
      element.hidden &&= !latest[1].has(needs);
      if (element.hidden) return;
      const history = intervals
        .map(({ at, growth, levels }) => [100 + (100 * (at - end)) / WINDOW_S, own(growth, levels)])
        .filter(([x]) => x >= 0);
      plots.forEach((plot, index) => fill(figures[index], draw(plot, history, latest)));
    },
  };
}

function draw({ title, unit, format, value, second, tone }, history, latest) {
  const [main, other] = [value, second?.value].map((read) =>
    read ? history.map(([x, reading]) => [x, read(...reading)]) : [],
  );
  const most = Math.max(0, ...[...main, ...other].map(([, y]) => y).filter(Number.isFinite));
  const top = most ? roundedUp(most) : 1;
  const path = (points, kind, trace) => svg("path", { class: kind, d: runs(points, top).map(trace).join("") });
  return [
    html(
      "figcaption",
      {},
      title,
      second && html("span", { class: "legend" }, `${second.name} ${format(second.value(...latest))}`),
    ),
    html("p", {}, html("strong", {}, format(value(...latest))), " ", unit),
    html(
      "div",
      { class: `chart ${(most && tone) || ""}`, "aria-hidden": "true" },
      most > 0 && html("span", {}, format(top)),
      svg(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        path(main, "area", area),
        path(other, "second", line),
        path(main, "line", line),
      ),
    ),
  ];
}

// A lone point becomes a short dash.
const line = (run) => (run.length > 1 ? `M${run.join("L")}` : `M${run[0]}h-2`);
const area = (run) => `M${run[0][0]},100L${run.join("L")}V100Z`;

/** The points in the plot's units, split wherever there was nothing to measure. */
function runs(points, top) {
  const found = [[]];
  for (const [x, y] of points) {
    if (Number.isFinite(y)) found.at(-1).push([x, 100 - (100 * y) / top]);
    else found.push([]);
  }
  return found.filter((run) => run.length);
}

function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}
