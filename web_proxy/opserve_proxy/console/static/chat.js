// A streaming chat, over the OpenAI dialect.

import { call, events } from "./api.js";
import { fill, html } from "./dom.js";
import { jsonField, Mistake, textField } from "./fields.js";
import { counted, duration, json, jsonObject, parseExactly } from "./format.js";
import { failureNote } from "./results.js";
import { chatSnippets, snippetsView } from "./snippets.js";

const PATH = "v1/chat/completions";

export function chatView(model, example) {
  const message = textField("Message", "Enter sends", example, true);
  const input = message.element.querySelector("textarea");
  const settings = jsonField("Settings", "OpenAI’s, as a JSON object", '{"temperature": 0.7}');
  const log = html("div", { class: "log", role: "log", "aria-label": "Conversation", tabindex: 0 });
  const send = html("button", { class: "primary" }, "Send");
  const outcome = html("span", { class: "muted", role: "status" });
  const snippets = snippetsView(() => chatSnippets(PATH, body(input.value ? withQuestion() : lastAsked)));
  const restart = html("button", { type: "button", onclick: forget }, "New chat");
  let history = [];
  let lastAsked = [];
  let running = null;

  const withQuestion = () => [...history, { role: "user", content: input.value }];

  function body(messages, extra = {}) {
    if (!messages.length) throw new Mistake(message, "Write a message.");
    const chosen = parseExactly(settings.read() ?? "{}");
    if (chosen?.constructor !== Object) throw new Mistake(settings, 'Expected an object, such as {"max_tokens": 100}.');
    return jsonObject(
      Object.entries({ ...chosen, model, messages, stream: true, ...extra }).map(([key, value]) => [key, json(value)]),
    );
  }

  function forget() {
    running?.abort();
    history = [];
    lastAsked = [];
    for (const element of [log, outcome]) fill(element);
    snippets.update();
    input.focus();
  }

  async function submit(event) {
    event.preventDefault();
    if (running) return running.abort();
    for (const field of [message, settings]) field.blame(null);
    try {
      const messages = input.value.trim() ? withQuestion() : [];
      await converse(messages, body(messages, { stream_options: { include_usage: true } }));
    } catch (failure) {
      fill(outcome);
      if (failure instanceof Mistake) failure.field.blame(failure.message);
      else if (failure.status === 400)
        (/^messages|prompt/.test(failure.message) ? message : settings).blame(failure.message);
      else log.append(failureNote(failure));
    }
    running = null;
    fill(send, "Send");
    snippets.update();
  }

  /** A question that is refused stays in its box. */
  async function converse(messages, request) {
    const { signal } = (running = new AbortController());
    const [question, answer] = [messages.at(-1), { role: "assistant", content: "" }];
    const began = performance.now();
    fill(send, "Stop");
    fill(outcome, "Writing…");
    try {
      const reply = await call(PATH, request, signal);
      const bubble = html("p", { class: "assistant" });
      log.append(html("p", { class: "user" }, question.content), bubble);
      [history, lastAsked] = [[...messages, answer], messages];
      if (input.value === question.content) input.value = "";
      for await (const { choices, usage } of events(reply)) {
        const text = choices.find((choice) => choice.index === 0)?.delta.content ?? "";
        answer.content += text;
        bubble.append(text);
        log.scrollTop = log.scrollHeight;
        if (usage)
          fill(
            outcome,
            `${counted(usage.completion_tokens, "token")} in ${duration((performance.now() - began) / 1000)}`,
          );
      }
    } catch (failure) {
      if (!signal.aborted) throw failure;
      fill(outcome, "Stopped");
    }
  }

  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) input.form.requestSubmit();
  });
  snippets.update();
  const actions = html("div", { class: "actions" }, send, restart, outcome);
  const form = html(
    "form",
    { class: "card", onsubmit: submit, oninput: snippets.update },
    log,
    message.element,
    settings.element,
    actions,
  );
  return html("div", { class: "halves" }, form, snippets.element);
}
