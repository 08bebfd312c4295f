// A form's fields. `read()` gives a field's value as JSON text, or null to leave it out.
// What is typed is sent as typed, since JavaScript would round a large integer.
// `file()` names the file that the value came from, if it came from one.

import { fill, html, newId } from "./dom.js";
import { bytes, parseExactly } from "./format.js";

/** A fault that the form finds by itself, in `field`. */
export class Mistake extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

function field(name, hint, control, read, content = control) {
  const error = html("p", { class: "error", id: newId(), role: "alert" });
  control.id = newId();
  control.setAttribute("aria-describedby", error.id);
  const head = html(
    "div",
    { class: "heading" },
    html("label", { for: control.id }, name),
    html("code", { class: "muted" }, hint),
  );
  return {
    name,
    read,
    control,
    file: () => undefined,
    element: html("div", { class: "field" }, head, content, error),
    /** With no `message`, clears the error. */
    showError(message, advice) {
      fill(error, message, advice);
      control.ariaInvalid = message ? "true" : null;
      if (!message) return;
      control.closest("details")?.setAttribute("open", "");
      control.focus();
      error.scrollIntoView({ block: "nearest" });
    },
  };
}

/** An optional text that is empty is left out. */
export function textField(name, hint, text, optional) {
  const control = html("textarea", { rows: 2, class: "prose" }, text);
  return field(name, hint, control, () => (optional && !control.value ? null : JSON.stringify(control.value)));
}

/** One value of a table's column. `choices` are suggested. An empty cell is missing, if the column allows that. */
export function cellField({ name, dtype, optional, nullable, labels: choices }, example) {
  const options = choices.map((value) => html("option", { value }));
  const list = html("datalist", { id: newId() }, options);
  const control = html("input", { class: "cell", list: list.id, value: example, autocomplete: "off" });
  function read() {
    const typed = control.value.trim();
    if (!typed && (optional || nullable)) return optional ? null : "null";
    if (dtype === "string") return JSON.stringify(control.value);
    return jsonIn(self, typed, dtype === "bool" ? "true" : dtype.includes("int") ? "1" : "1.5", true);
  }
  const self = field(name, nullable ? `${dtype}, or empty` : dtype, control, read, [control, list]);
  return self;
}

/** `like` is a value of the kind that the field takes. */
export function jsonField(name, hint, text, like, required = false) {
  const control = html("textarea", { rows: 1, spellcheck: "false", autocapitalize: "off" }, text);
  const self = field(name, hint, control, () => jsonIn(self, control.value.trim(), like, required));
  return self;
}

function jsonIn(field, typed, like, required) {
  if (!typed && required) throw new Mistake(field, `${field.name} needs a value, written like ${like}.`);
  try {
    if (typed) JSON.parse(typed);
  } catch {
    throw new Mistake(field, `${field.name} cannot be read. Write it like ${like}, and check its brackets and commas.`);
  }
  return typed || null;
}

export const schemaField = () =>
  jsonField("JSON schema", "optional", null, '{"type": "object", "properties": {"city": {"type": "string"}}}');

/** The value of a field that holds named settings. */
export function objectIn(field) {
  const value = parseExactly(field.read() ?? "{}");
  if (value !== null && Object.getPrototypeOf(value) === Object.prototype) return value;
  throw new Mistake(field, `Write ${field.name} as names and values in braces, like {"name": 1}.`);
}

/** `kind` is "image" or "audio". `example` is a PNG or a WAV file in base64, or undefined. */
export function fileField(name, kind, example) {
  const control = html("input", { type: "file", accept: `${kind}/*`, onchange: choose });
  const [none, onerror] = [`No ${kind}`, () => (preview.hidden = true)];
  const preview =
    kind === "audio"
      ? html("audio", { "aria-label": "The audio to send", controls: true, onerror })
      : html("img", { alt: "The image to send", onerror });
  const caption = html("span", { class: "muted" });
  const remove = html("button", { type: "button", onclick: clear }, "Remove");
  let contents, reader;

  function show(url, text) {
    contents = url?.slice(url.indexOf(",") + 1);
    preview.hidden = remove.hidden = !url;
    if (url) preview.src = url;
    else preview.pause?.();
    fill(caption, text);
  }

  function changeTo(url, text) {
    show(url, text);
    caption.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function clear() {
    reader?.abort();
    control.value = "";
    control.focus();
    changeTo(null, none);
  }

  function choose() {
    const [file] = control.files;
    if (!file) return clear();
    reader?.abort();
    reader = new FileReader();
    reader.onload = () => changeTo(reader.result, `${file.name}, ${bytes(file.size)}`);
    reader.onerror = () => changeTo(null, `Cannot read ${file.name}`);
    reader.readAsDataURL(file);
  }

  function read() {
    if (reader?.readyState === FileReader.LOADING) throw new Mistake(self, "The file is still being read.");
    return contents === undefined ? null : `"${contents}"`;
  }

  const type = kind === "audio" ? "audio/wav" : "image/png";
  show(example && `data:${type};base64,${example}`, example ? "An example" : none);
  const content = html("div", { class: `file ${kind}` }, preview, html("div", {}, caption, control, remove));
  const file = () => contents && control.files[0]?.name;
  const self = { ...field(name, `${kind} file`, control, read, content), file };
  return self;
}

/** With all of `names` ticked, it is left out. The output named `always`, if there is one, cannot be unticked. */
export function fetchField(names, ticked, always) {
  const boxes = names.map((value) =>
    html("input", {
      type: "checkbox",
      value,
      checked: [...ticked, always].includes(value),
      disabled: value === always,
    }),
  );
  const labels = boxes.map((box) => html("label", {}, box, box.value));
  const group = html("div", { class: "choices", role: "group", "aria-label": "fetch", tabindex: -1 }, labels);
  const self = field("fetch", "outputs", group, () => {
    const chosen = boxes.filter((box) => box.checked).map((box) => JSON.stringify(box.value));
    if (boxes.length && !chosen.length) throw new Mistake(self, "Choose at least one output.");
    return chosen.length === boxes.length ? null : `[${chosen.join(", ")}]`;
  });
  return self;
}
