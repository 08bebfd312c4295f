// Builds elements. A string among the children becomes text, never markup.

const drawn = new WeakMap();
let lastId = 0;

export const html = (tag, ...rest) => build(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) => build(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
export const newId = () => `id-${++lastId}`;

function build(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** Children may be nested in arrays. Those that are false, null or undefined are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Draws only if `data` has changed, so that polling disturbs no selected text. A link keeps the focus. */
export function redraw(element, data, draw) {
  const key = JSON.stringify(data);
  if (drawn.get(element) === key) return;
  drawn.set(element, key);
  const focused = element.querySelector("a:focus");
  fill(element, draw(data));
  if (focused) [...element.querySelectorAll("a")].find((link) => link.href === focused.href)?.focus();
}

export function section(title, note, ...children) {
  const id = newId();
  return html(
    "section",
    { "aria-labelledby": id },
    html("div", { class: "heading" }, html("h2", { id }, title), note),
    children,
  );
}

/** A choice of one of `names`, made of radio buttons so that arrow keys work. */
export function switcher(label, names, onChoose) {
  const name = newId();
  const option = (text, index) =>
    html(
      "label",
      {},
      html("input", { type: "radio", name, checked: index === 0, onchange: () => onChoose(text) }),
      text,
    );
  return html("div", { class: "switcher", role: "radiogroup", "aria-label": label }, names.map(option));
}

export const badge = (state, text = state) => html("span", { class: `badge ${state}` }, text);
