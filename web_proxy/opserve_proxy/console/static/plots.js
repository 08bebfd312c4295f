// A model's live plots.

import { fill, html, section, svg } from "./dom.js";
import { duration, number } from "./format.js";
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

const PLOTS = [
  { title: "Requests", unit: "per second", format: number, value: requestRate },
  {
    title: "Latency",
    unit: "mean",
    format: duration,
    value: (growth) => growth.mean("request_seconds"),
    second: { name: "p95", value: (growth) => growth.quantile("request_seconds", 0.95) },
  },
  { title: "Errors", unit: "per second", format: number, value: errorRate, tone: "bad" },
  { title: "Batch size", unit: "mean", format: number, value: (growth) => growth.mean("bundle_requests") },
];

export function plotsView(model) {
  const figures = PLOTS.map(({ title }) => html("figure", { class: "card plot", "aria-label": title }));
  const note = html("span", { class: "muted" }, "The last minute");
  return {
    element: section("Traffic", note, html("div", { class: "plots" }, figures)),
    update(traffic) {
      const { end, intervals } = traffic;
      const history = intervals
        .map(({ at, growth }) => [100 + (100 * (at - end)) / WINDOW_S, growth.where({ model })])
        .filter(([x]) => x >= 0);
      const latest = traffic.recent(HEADLINE_S).where({ model });
      PLOTS.forEach((plot, index) => fill(figures[index], draw(plot, history, latest)));
    },
  };
}

function draw({ title, unit, format, value, second, tone }, history, latest) {
  const [main, other] = [value, second?.value].map((read) =>
    read ? history.map(([x, growth]) => [x, read(growth)]) : [],
  );
  const most = Math.max(0, ...[...main, ...other].map(([, y]) => y).filter(Number.isFinite));
  const top = most ? roundedUp(most) : 1;
  const path = (points, kind, trace) => svg("path", { class: kind, d: runs(points, top).map(trace).join("") });
  return [
    html(
      "figcaption",
      {},
      title,
      second && html("span", { class: "legend" }, `${second.name} ${format(second.value(latest))}`),
    ),
    html("p", {}, html("strong", {}, format(value(latest))), " ", unit),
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
