// The form that sends one prediction.

import { call, modelPath } from "./api.js";
import { fill, html } from "./dom.js";
import { fetchField, imageField, jsonField, Mistake, textField } from "./fields.js";
import { duration, json, jsonObject, parseExactly, shape } from "./format.js";
import { failureNote, resultView } from "./results.js";
import { predictionSnippets, snippetsView } from "./snippets.js";

/** `example` is a body that suits the model, or null if its inputs are too large for one. */
export function formView(model, version, example) {
  const sample = new Map(Object.entries(example?.feed ?? {}));
  const inputs = model.inputs.map((spec) => inputField(spec, sample.get(spec.name)));
  const isMain = (_, index) => sample.has(model.inputs[index].name) || !model.inputs[index].optional;
  const outputs = model.outputs.map((spec) => spec.name);
  const fetch = fetchField(outputs, example?.fetch ?? outputs);
  const parameters = jsonField("parameters", "JSON object", example?.parameters && json(example.parameters));
  const path = modelPath(model.name, "prediction");

  const answer = html("div", { class: "answer" }, html("p", { class: "empty" }, "The model’s answer appears here."));
  const outcome = html("span", { class: "muted", role: "status" });
  const snippets = snippetsView(() => predictionSnippets(path, body()));
  const others = inputs.filter((...entry) => !isMain(...entry));
  const form = html(
    "form",
    { class: "card", onsubmit: submit, oninput: snippets.update, onkeydown: submitOnControlEnter },
    inputs.filter(isMain).map((field) => field.element),
    others.length > 0 &&
      html(
        "details",
        {},
        html("summary", {}, "Other inputs"),
        others.map((field) => field.element),
      ),
    outputs.length > 0 && fetch.element,
    parameters.element,
    html(
      "div",
      { class: "actions" },
      html("button", { class: "primary" }, "Run"),
      html("span", { class: "muted" }, "Ctrl + Enter"),
    ),
  );
  let running;

  function body() {
    const given = (fields) => fields.map((field) => [field.name, field.read()]).filter(([, text]) => text !== null);
    const pinned = version ? [["version", JSON.stringify(version)]] : [];
    return jsonObject([["feed", jsonObject(given(inputs))], ...given([fetch, parameters]), ...pinned]);
  }

  async function submit(event) {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    for (const field of [...inputs, fetch, parameters]) field.blame(null);
    fill(outcome, "Running…");
    const began = performance.now();
    try {
      const reply = await call(path, body(), signal);
      const text = await reply.text();
      const took = duration((performance.now() - began) / 1000);
      fill(outcome, `${took} from version ${reply.headers.get("X-Model-Version")}`);
      fill(answer, resultView(parseExactly(text).result, model));
    } catch (failure) {
      if (signal.aborted) return;
      const field =
        failure instanceof Mistake
          ? failure.field
          : failure.status === 400 && fieldNamed(failure.message, inputs, fetch, parameters);
      fill(outcome, failure.status ? `HTTP ${failure.status}` : field ? "Not sent" : "No answer");
      fill(answer, field ? html("p", { class: "empty" }, `See the note under ${field.name}.`) : failureNote(failure));
      if (field) field.blame(failure.message);
    }
  }

  snippets.update();
  const result = html(
    "div",
    { class: "card result", role: "group", "aria-label": "Result" },
    html("div", { class: "heading" }, html("h3", {}, "Result"), outcome),
    answer,
  );
  return html("div", { class: "halves" }, form, result, snippets.element);
}

function submitOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
}

function inputField(spec, example) {
  const oneForEachRow = spec.shape?.length === Number(spec.batch_axis) && !Array.isArray(example);
  if (spec.dtype === "string" && oneForEachRow) {
    return spec.base64 ? imageField(spec.name, example) : textField(spec.name, "text", example, spec.optional);
  }
  return jsonField(spec.name, `${spec.dtype} ${shape(spec.shape)}`, example === undefined ? null : json(example));
}

/** The field that a refusal names first. Only its first clause counts, since the rest may list every input. */
function fieldNamed(message, inputs, fetch, parameters) {
  const [clause] = message.replace(/model "(?:[^"\\]|\\.)*"/g, "model").split("; ");
  const spellings = [
    ...inputs.flatMap((field) => [`feed.${field.name}`, JSON.stringify(field.name)].map((text) => [field, text])),
    [fetch, "fetch"],
    ...["parameter", ...keysOf(parameters)].map((text) => [parameters, text]),
  ];
  const found = spellings
    .map(([field, text]) => ({ field, text, at: clause.indexOf(text) }))
    .filter(({ at }) => at >= 0);
  return found.sort((a, b) => a.at - b.at || b.text.length - a.text.length)[0]?.field;
}

/** None if the field has been edited into something else since it was sent. */
function keysOf(field) {
  try {
    const value = JSON.parse(field.read());
    return value.constructor === Object ? Object.keys(value).filter(Boolean) : [];
  } catch {
    return [];
  }
}
