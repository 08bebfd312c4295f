// Shows a prediction's outputs: labels as bars, texts as text, and the rest as JSON.

import { html } from "./dom.js";
import { counted, json, shape } from "./format.js";

const MAX_ROWS = 8;
const MAX_BARS = 10;
const MAX_CHARACTERS = 20_000;

export const CUT_ANSWER = "Cut: the answer reached max_tokens, or the model’s limit.";

export function failureNote({ message, requestId }, lead) {
  const id = requestId && html("small", {}, `Request ${requestId}`);
  return html("p", { class: "error", role: "alert" }, lead, message, id);
}

/** What was cut comes first, so that nobody reads the outputs without it. */
export function replyView({ result, truncated_rows: cutInputs = [] }, model) {
  const reasons = model.slots ? (result.finish_reason ?? []) : [];
  const cutAnswers = reasons.flatMap((reason, row) => (reason === "length" ? [row] : []));
  const several = Object.values(result).some((value) => sizes(value)[0] > 1);
  const notice = (text, rows) =>
    rows.length > 0 && html("p", { class: "notice" }, text, several && ` Rows, from 0: ${rows.join(", ")}.`);
  return [
    notice("Cut: the text was too long, so the model read only part of it.", cutInputs),
    notice(CUT_ANSWER, cutAnswers),
    resultView(result, model),
  ];
}

function resultView(result, model) {
  const { labels, scores, spans } = result;
  const scored = sizes(labels).length === 2 && shape(sizes(labels)) === shape(sizes(scores));
  const shownAsBars = scored ? ["labels", "scores", "spans"] : [];
  const labelled = (label, row, index) =>
    spans ? [spans[row]?.[index], " ", html("code", { class: "muted" }, label)] : label;
  // A row with fewer labels than another is padded with empty ones.
  const rows =
    scored &&
    labels.map((names, row) =>
      names.flatMap((label, index) => (label === "" ? [] : [[labelled(label, row, index), scores[row][index]]])),
    );
  const rest = Object.entries(result).filter(([name]) => !shownAsBars.includes(name));
  return [
    scored && barCharts(rows),
    rest.map(([name, value]) =>
      output(
        name,
        value,
        model.outputs.find((spec) => spec.name === name),
      ),
    ),
  ];
}

function output(name, value, spec) {
  const head = html(
    "div",
    { class: "heading" },
    html("code", {}, name),
    html("code", { class: "muted" }, shape(sizes(value))),
  );
  return html("div", { class: "output" }, head, values(value, spec?.labels ?? []));
}

function values(value, labels) {
  const found = sizes(value);
  if (labels.length && found.length <= 2 && found.at(-1) === labels.length) {
    const ranked = (row) =>
      row.map((score, index) => [labels[index], score]).sort((a, b) => Number(b[1]) - Number(a[1]));
    return barCharts((found.length === 1 ? [value] : value).map(ranked));
  }
  if (found.length === 1 && typeof value[0] === "string" && value.length <= MAX_ROWS) {
    return value.map((text) => html("p", { class: "text" }, text));
  }
  return html("pre", { tabindex: 0 }, shortened(json(value), MAX_CHARACTERS));
}

/** Each row is a list of `[label, score]`. */
function barCharts(rows) {
  return [rows.slice(0, MAX_ROWS).map(barChart), more(rows.length - MAX_ROWS, "more row")];
}

function barChart(row) {
  if (!row.length) return html("p", { class: "muted" }, "No labels");
  const top = row.reduce((most, [, score]) => Math.max(most, Number(score) || 0), 1);
  const bar = ([label, score]) =>
    html(
      "li",
      {},
      html("span", {}, label),
      html("data", { value: score, title: score }, typeof score === "number" ? score.toFixed(4) : `${score}`),
      html("span", { class: "bar", "--share": Math.max(Number(score) / top, 0) || 0 }),
    );
  return [html("ul", { class: "bars" }, row.slice(0, MAX_BARS).map(bar)), more(row.length - MAX_BARS, "more label")];
}

const more = (count, noun) => count > 0 && html("p", { class: "muted" }, `and ${counted(count, noun)}`);

export function shortened(text, limit) {
  return text.length > limit
    ? [text.slice(0, limit), html("i", { class: "muted" }, ` … ${counted(text.length - limit, "more character")}`)]
    : text;
}

const sizes = (value) => (Array.isArray(value) ? [value.length, ...sizes(value[0])] : []);
