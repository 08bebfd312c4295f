// The form that sends one prediction.

import { call, modelPath, readJson } from "./api.js";
import { fill, html } from "./dom.js";
import { cellField, fetchField, fileField, jsonField, objectIn, schemaField, textField } from "./fields.js";
import { duration, json, jsonObject, shape } from "./format.js";
import { failureNote, replyView } from "./results.js";
import { fileMark, predictionSnippets, snippetsView } from "./snippets.js";

/** `example` is a body that suits the model, or null if its inputs are too large for one. Call `aim` before use. */
export function formView(model, example) {
  const sample = new Map(Object.entries(example?.feed ?? {}));
  const inputs = model.inputs.map((spec) => inputField(spec, sample.get(spec.name)));
  const isMain = (_, index) => sample.has(model.inputs[index].name) || !model.inputs[index].optional;
  const outputs = model.outputs.map((spec) => spec.name);
  // Without finish_reason, the page could not tell a whole answer from one that was cut.
  const fetch = fetchField(outputs, example?.fetch ?? outputs, model.slots && "finish_reason");
  const suggested = example?.parameters && json(example.parameters);
  const parameters = jsonField("parameters", "optional", suggested, '{"name": 1}');
  const schema = schemaField();
  const path = modelPath(model.name, "prediction");

  const answer = html("div", { class: "answer" });
  const outcome = html("span", { class: "muted", role: "status" });
  const stale = html("p", { class: "notice", hidden: true }, "This answers an earlier request. Run the form again.");
  const result = html(
    "div",
    { class: "card result", role: "group", "aria-label": "Result" },
    html("div", { class: "heading" }, html("h3", {}, "Result"), outcome),
    stale,
    answer,
  );
  const fileOrValue = (field) => (field.file() ? fileMark(field.file()) : field.read());
  const snippets = snippetsView(() => predictionSnippets(path, body(fileOrValue)));
  const run = html("button", { class: "primary" }, "Run");
  const others = inputs.filter((...entry) => !isMain(...entry));
  const form = html(
    "form",
    { class: "card", onsubmit: submit, oninput: edited, onkeydown: submitOnControlEnter },
    inputs.filter(isMain).map((field) => field.element),
    others.length > 0 &&
      html(
        "details",
        {},
        html("summary", {}, "Other inputs"),
        others.map((field) => field.element),
      ),
    outputs.length > 0 && fetch.element,
    model.slots > 0 && schema.element,
    parameters.element,
    html("div", { class: "actions" }, run, html("span", { class: "muted" }, "Ctrl + Enter")),
  );
  // `answered` says whether the result holds an answer, or will when the request that is `running` ends.
  let version, running, answered;

  function body(read = (field) => field.read()) {
    // It throws if they are no object.
    const chosen = objectIn(parameters);
    const all = schema.read() ? json({ ...chosen, json_schema: objectIn(schema) }) : parameters.read();
    const given = (fields) => fields.map((field) => [field.name, read(field)]).filter(([, text]) => text !== null);
    const pinned = version ? [["version", JSON.stringify(version)]] : [];
    const rest = [...given([fetch]), ...(all ? [["parameters", all]] : []), ...pinned];
    return jsonObject([["feed", jsonObject(given(inputs))], ...rest]);
  }

  function clear(status) {
    running?.abort();
    [running, answered, stale.hidden] = [null, false, true];
    for (const field of [...inputs, fetch, schema, parameters]) field.showError(null);
    fill(outcome, status);
    fill(answer, html("p", { class: "empty" }, "The model’s answer appears here."));
  }

  /** An error goes with the request that it was about. An answer stays, for comparison. */
  function edited() {
    if (answered) stale.hidden = false;
    else clear();
    snippets.update();
  }

  async function submit(event) {
    event.preventDefault();
    clear("Running…");
    const { signal } = (running = new AbortController());
    answered = true;
    const began = performance.now();
    try {
      const sent = body();
      const reply = await call(path, sent, signal);
      const content = await readJson(reply);
      const took = duration((performance.now() - began) / 1000);
      fill(outcome, `${took} from version ${reply.headers.get("X-Model-Version")}`);
      fill(answer, replyView(content, model, JSON.parse(sent).feed));
      running = null;
      result.scrollIntoView({ block: "nearest" });
    } catch (failure) {
      if (!signal.aborted) refuse(failure);
    }
  }

  function refuse(failure) {
    const ofSchema = schema.control.value.trim() && /schema/i.test(failure.message) && schema;
    const named = failure.status === 400 && (ofSchema || fieldNamed(failure.message, inputs, fetch, parameters));
    const field = failure.field ?? named;
    // Most models that generate cannot cut a prompt. The message of one that can says how.
    const cuts = failure.reason === "TEXT_TOO_LONG" && !model.slots;
    const offer = cuts && html("button", { type: "button", onclick: cutAndRun }, "Cut the text and run");
    clear(failure.status ? `HTTP ${failure.status}` : field ? "Not sent" : "No answer");
    if (field) {
      fill(answer, html("p", { class: "empty" }, `See the note under ${field.name}.`));
      field.showError(inFormsWords(failure.message), offer);
    } else {
      fill(answer, failureNote(failure), offer);
      result.scrollIntoView({ block: "nearest" });
    }
  }

  function cutAndRun() {
    parameters.control.value = json({ ...objectIn(parameters), truncate: true });
    snippets.update();
    run.focus();
    form.requestSubmit();
  }

  const leave = () => running && clear("Cancelled");
  return {
    element: html("div", { class: "halves" }, form, result, snippets.element),
    leave,
    /** Versions with one signature share a form. With no `pinned` version, it calls the default. */
    aim(described, pinned) {
      model = described;
      if (pinned === version) return;
      version = pinned;
      leave();
      edited();
    },
  };
}

function submitOnControlEnter(event) {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
}

function inputField(spec, example) {
  const oneForEachRow = spec.shape?.length === Number(spec.batch_axis) && !Array.isArray(example);
  if (oneForEachRow && spec.base64) return fileField(spec.name, spec.name === "audio" ? "audio" : "image", example);
  if (oneForEachRow && (spec.dtype !== "string" || spec.nullable || spec.labels.length)) return cellField(spec, example);
  if (oneForEachRow) return textField(spec.name, "text", example, spec.optional);
  const like = { string: '["one", "two"]', bool: "[true, false]" }[spec.dtype] ?? "[1, 2]";
  const text = example === undefined ? null : json(example);
  return jsonField(spec.name, `${spec.dtype} ${shape(spec.shape)}`, text, like, !spec.optional);
}

/** The server names a value by its place in the body, which the form does not show. Quoted text is left as it is. */
function inFormsWords(message) {
  return message.replace(/("(?:[^"\\]|\\.)*")|\b(?:feed|parameters)\.(?=\S)/g, "$1").replace(/^feed /, "The form ");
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
