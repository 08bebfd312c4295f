// Shows a prediction's outputs by their names and shapes: scores as bars, texts as text, and the rest as JSON.

import { html } from "./dom.js";
import { boxedImage, markedText } from "./findings.js";
import { counted, json, shape } from "./format.js";

const MAX_ROWS = 8;
const MAX_BARS = 10;
const MAX_CHARACTERS = 20_000;
const MAX_DOCUMENT = 200;

export const CUT_ANSWER = "Cut: the answer reached max_tokens, or the model’s limit.";

export function failureNote({ message, requestId }, lead) {
  const id = requestId && html("small", {}, `Request ${requestId}`);
  return html("p", { class: "error", role: "alert" }, lead, message, id);
}

/** What was cut comes first, so that nobody reads the outputs without it. */
export function replyView({ result, truncated_rows: cutInputs = [] }, model, feed) {
  const reasons = model.slots ? (result.finish_reason ?? []) : [];
  const cutAnswers = reasons.flatMap((reason, row) => (reason === "length" ? [row] : []));
  const several = Object.values(result).some((value) => sizes(value)[0] > 1);
  const notice = (text, rows) =>
    rows.length > 0 && html("p", { class: "notice" }, text, several && ` Rows, from 0: ${rows.join(", ")}.`);
  return [
    notice("Cut: the text was too long, so the model read only part of it.", cutInputs),
    notice(CUT_ANSWER, cutAnswers),
    resultView(result, model, feed),
  ];
}

function resultView(result, model, feed) {
  const views = [scoredLists, rankedDocuments].map((view) => view(result, model, feed)).filter(Boolean);
  const rest = Object.entries(result).filter(([name]) => !views.some(({ shows }) => shows.includes(name)));
  return [
    views.map(({ element }) => element),
    rest.map(([name, value]) =>
      output(
        name,
        value,
        model.outputs.find((spec) => spec.name === name),
      ),
    ),
  ];
}

/** Labels or answers with their scores, and their places in the text or the image that was sent. */
function scoredLists(result, model, feed) {
  const { scores, spans, starts, ends, boxes } = result;
  const key = ["labels", "answers"].find((name) => sizes(result[name]).length === 2);
  if (!key || shape(sizes(result[key])) !== shape(sizes(scores))) return null;
  // A row with fewer than another is padded with empty names. An empty answer that has a score is a finding.
  const rows = result[key].map((names, row) =>
    names
      .map((name, place) => ({ name, score: scores[row][place], of: (values) => values?.[row]?.[place] }))
      .filter(({ name, score }) => name !== "" || score > 0),
  );
  const bar = ({ name, score, of }) => [
    spans ? [of(spans), " ", html("code", { class: "muted" }, name)] : name || html("i", {}, "No answer"),
    score,
  ];
  const [first] = rows;
  const text = feed.context ?? feed.words ?? feed.text;
  const image = feed[model.inputs.find((spec) => spec.base64)?.name];
  // Answers are alternatives, which overlap, so only the best is marked.
  const marks = (key === "answers" ? first.slice(0, 1) : first).map(({ of }) => [of(starts), of(ends)]);
  const marked = starts && ends && typeof text === "string" && markedText(text, marks);
  const located = first.map(({ name, of }) => [name, of(boxes)]);
  const boxed = sizes(boxes)[2] === 4 && typeof image === "string" && boxedImage(image, located);
  return {
    shows: [key, "scores", "spans"],
    element: [marked || false, boxed, barCharts(rows.map((row) => row.map(bar)))],
  };
}

function rankedDocuments({ relevance }, _, feed) {
  const documents = [feed.text_pair].flat();
  if (sizes(relevance).length !== 1 || relevance.length !== documents.length || !feed.text_pair) return null;
  const row = documents.map((text, place) => [shortened(text, MAX_DOCUMENT), relevance[place]]);
  return { shows: ["relevance"], element: barChart(row.sort((a, b) => b[1] - a[1])) };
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
