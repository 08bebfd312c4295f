// A model's "Try it": its form and, if it has one, its chat.

import { chatView } from "./chat.js";
import { fill, html, section, switcher } from "./dom.js";
import { formView } from "./form.js";

/** The chat lasts as long as this view, and a form for each signature that it has shown. */
export function trialView(name) {
  const forms = new Map();
  const holder = html("div");
  const kinds = switcher("Kind of request", ["Chat", "Tensors"], (chosen) => {
    kind = chosen;
    show();
  });
  let kind = "Chat";
  let chat, form, shown;

  function show() {
    const view = kind === "Chat" && !kinds.hidden ? chat : form;
    if (view === shown) return;
    shown?.leave();
    fill(holder, (shown = view).element);
  }

  return {
    element: section("Try it", kinds, holder),
    leave: () => shown?.leave(),
    update({ model, example }, pinned, isDefault) {
      if (!forms.has(model.signature_id)) forms.set(model.signature_id, formView(model, example));
      form = forms.get(model.signature_id);
      form.aim(model, pinned);
      // OpenAI's API cannot name a version, so only the default offers a chat.
      kinds.hidden = !(isDefault && model.slots && example?.feed.messages);
      if (!kinds.hidden) chat ??= chatView(name, JSON.parse(example.feed.messages)[0].content);
      show();
    },
  };
}
