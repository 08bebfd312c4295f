// A form's fields. `read()` gives a field's value as JSON text, or null to leave it out.
// What is typed is sent as typed, since JavaScript would round a large integer.

import { fill, html, newId } from "./dom.js";
import { bytes } from "./format.js";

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
    element: html("div", { class: "field" }, head, content, error),
    /** With no `message`, clears the error. */
    blame(message) {
      fill(error, message);
      control.ariaInvalid = message ? "true" : null;
      if (!message) return;
      control.closest("details")?.setAttribute("open", "");
      control.focus();
    },
  };
}

/** An optional text that is empty is left out. */
export function textField(name, hint, text, optional) {
  const control = html("textarea", { rows: 2, class: "prose" }, text);
  return field(name, hint, control, () => (optional && !control.value ? null : JSON.stringify(control.value)));
}

export function jsonField(name, hint, text) {
  const control = html("textarea", { rows: 1, spellcheck: "false", autocapitalize: "off" }, text);
  const self = field(name, hint, control, () => {
    const typed = control.value.trim();
    try {
      if (typed) JSON.parse(typed);
    } catch (fault) {
      throw new Mistake(self, `${name} is not valid JSON: ${fault.message}`);
    }
    return typed || null;
  });
  return self;
}

/** `example` is a PNG file in base64, or undefined. */
export function imageField(name, example) {
  const control = html("input", { type: "file", accept: "image/*", onchange: choose });
  const preview = html("img", { alt: "The image to send", onerror: () => (preview.hidden = true) });
  const caption = html("span", { class: "muted" });
  const remove = html("button", { type: "button", onclick: clear }, "Remove");
  let contents;

  function show(url, text) {
    contents = url?.slice(url.indexOf(",") + 1);
    preview.hidden = remove.hidden = !url;
    if (url) preview.src = url;
    fill(caption, text);
  }

  function changeTo(url, text) {
    show(url, text);
    caption.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function clear() {
    control.value = "";
    control.focus();
    changeTo(null, "No image");
  }

  function choose() {
    const [file] = control.files;
    if (!file) return clear();
    const reader = new FileReader();
    reader.onload = () => changeTo(reader.result, `${file.name}, ${bytes(file.size)}`);
    reader.onerror = () => changeTo(null, `Cannot read ${file.name}`);
    reader.readAsDataURL(file);
  }

  show(example && `data:image/png;base64,${example}`, example ? "An example" : "No image");
  const content = html("div", { class: "image" }, preview, html("div", {}, caption, control, remove));
  return field(name, "image file", control, () => (contents === undefined ? null : JSON.stringify(contents)), content);
}

/** With all of `names` ticked, it is left out. */
export function fetchField(names, ticked) {
  const boxes = names.map((name) => html("input", { type: "checkbox", value: name, checked: ticked.includes(name) }));
  const labels = boxes.map((box) => html("label", {}, box, box.value));
  const group = html("div", { class: "choices", role: "group", "aria-label": "fetch", tabindex: -1 }, labels);
  const self = field("fetch", "outputs", group, () => {
    const chosen = boxes.filter((box) => box.checked).map((box) => JSON.stringify(box.value));
    if (boxes.length && !chosen.length) throw new Mistake(self, "Choose at least one output.");
    return chosen.length === boxes.length ? null : `[${chosen.join(", ")}]`;
  });
  return self;
}
