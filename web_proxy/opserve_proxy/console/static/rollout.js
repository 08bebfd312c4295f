// A canary beside the stable version.

import { html, section } from "./dom.js";
import { counted, duration } from "./format.js";

/** Each server compares the versions by itself, so each that has a canary gets a table. */
export function rolloutSections(statuses) {
  const canaries = statuses.filter((status) => status.canary);
  return canaries.map(({ version, endpoint, canary: report }) => {
    const stable = statuses.find((status) => status.endpoint === endpoint && status.label === "stable");
    const row = (name, { requests, errors, median_ms: ms }) =>
      html(
        "tr",
        {},
        html("th", { scope: "row" }, name),
        [requests, errors].map((count) => html("td", {}, count.toLocaleString("en"))),
        html("td", {}, duration(requests > errors ? ms / 1000 : NaN)),
      );
    const titles = ["Version", "Requests", "Errors", "Median time"].map((title) => html("th", {}, title));
    const rows = [row(`${stable?.version ?? ""} (stable)`, report.stable), row(`${version} (canary)`, report.canary)];
    const table = html("table", {}, html("thead", {}, html("tr", {}, titles)), html("tbody", {}, rows));
    const shares = `The canary answers ${report.canary_percent}%, and shadows ${report.shadow_percent}% of the rest`;
    return section(
      canaries.length > 1 ? `Rollout at ${endpoint}` : "Rollout",
      html("span", { class: "muted" }, shares),
      html("div", { class: "card scrolls rollout" }, table, html("p", { class: "muted" }, likeness(report))),
    );
  });
}

function likeness({ compared, mean_distance: distance, dropped_shadows: dropped }) {
  const measured = `${Number(distance.toPrecision(3))}, over ${counted(compared, "request")}`;
  return [
    compared ? `The mean distance between their outputs is ${measured}.` : "No outputs have been compared.",
    dropped > 0 && ` The server dropped ${counted(dropped, "shadow request")}.`,
  ];
}
