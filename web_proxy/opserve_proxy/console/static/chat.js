// A streaming chat, over the OpenAI dialect.

import { call, events } from "./api.js";
import { conversationView } from "./conversation.js";
import { fill, html } from "./dom.js";
import { jsonField, Mistake, objectIn, schemaField, textField } from "./fields.js";
import { counted, duration, json } from "./format.js";
import { CUT_ANSWER, failureNote } from "./results.js";
import { chatSnippets, snippetsView } from "./snippets.js";

const PATH = "v1/chat/completions";

export function chatView(model, example) {
  const message = textField("Message", "Enter sends", example, true);
  const system = textField("System prompt", "optional", null, true);
  const settings = jsonField("Settings", "OpenAI’s", '{"temperature": 0.7}', '{"max_tokens": 100}');
  const schema = schemaField();
  const input = message.control;
  const conversation = conversationView();
  const send = html("button", { class: "primary" }, "Send");
  const restart = html("button", { type: "button", onclick: forget }, "New chat");
  const outcome = html("span", { class: "muted", role: "status" });
  const refusal = html("div", { class: "refusal" });
  const snippets = snippetsView(() => chatSnippets(PATH, body(input.value ? withQuestion() : history.slice(0, -1))));
  let history = [];
  let running = null;

  const withQuestion = () => [...history, { role: "user", content: input.value }];

  /** Messages in Settings, such as a system prompt, come before the conversation. */
  function body(turns) {
    if (!turns.length) throw new Mistake(message, "Write a message.");
    const { messages = [], ...chosen } = objectIn(settings);
    if (!Array.isArray(messages)) throw new Mistake(settings, "messages must be a list, which opens the conversation.");
    const fixed = { model, stream: true, stream_options: undefined, n: 1 };
    const clash = Object.keys(fixed).find((key) => key in chosen && chosen[key] !== fixed[key]);
    if (clash) throw new Mistake(settings, `The chat streams one answer from this model, so it cannot take ${clash}.`);
    const opening = system.control.value ? [{ role: "system", content: system.control.value }] : [];
    if (schema.read()) {
      chosen.response_format = { type: "json_schema", json_schema: { name: "answer", schema: objectIn(schema) } };
    }
    return { ...chosen, model, messages: [...opening, ...messages, ...turns], stream: true };
  }

  function forget() {
    running?.abort();
    history = [];
    conversation.clear();
    fill(outcome);
    edited();
    input.focus();
  }

  function edited() {
    for (const field of [message, system, schema, settings]) field.showError(null);
    fill(refusal);
    snippets.update();
  }

  async function submit(event) {
    event.preventDefault();
    if (running) return running.abort();
    const { signal } = (running = new AbortController());
    edited();
    fill(send, "Stop");
    fill(outcome, "Writing…");
    const began = performance.now();
    try {
      const turns = input.value.trim() ? withQuestion() : [];
      const reply = await call(PATH, json({ ...body(turns), stream_options: { include_usage: true } }), signal);
      fill(outcome, await listen(reply, turns, began, signal));
    } catch (failure) {
      fill(outcome, signal.aborted && "Stopped");
      if (!signal.aborted) refuse(failure);
    }
    running = null;
    fill(send, "Send");
    snippets.update();
  }

  /** A question that is refused stays in its box. */
  function refuse(failure) {
    if (failure instanceof Mistake) return failure.field.showError(failure.message);
    if (failure.status !== 400) return fill(refusal, failureNote(failure)).scrollIntoView({ block: "center" });
    if (schema.control.value.trim() && /schema/i.test(failure.message)) return schema.showError(failure.message);
    if (!/"messages"|prompt/.test(failure.message)) return settings.showError(failure.message);
    message.showError(failure.message, history.length > 0 && html("small", {}, "New chat drops the earlier messages."));
  }

  /** Writes the answer into the log, with a mark unless the model ended it. Gives a few words on how it went. */
  async function listen(reply, turns, began, signal) {
    const [question, said] = [turns.at(-1), { role: "assistant", content: "" }];
    const answer = conversation.ask(question.content);
    history = [...turns, said];
    if (input.value === question.content) input.value = "";
    let tokens = 0;
    try {
      for await (const { choices, usage } of events(reply)) {
        const text = choices[0]?.delta.content ?? "";
        said.content += text;
        answer.write(text);
        for (const { function: called } of choices[0]?.delta.tool_calls ?? []) {
          answer.write(`${called.name ? `\n→ ${called.name} ` : ""}${called.arguments ?? ""}`);
        }
        if (choices[0]?.finish_reason === "length") answer.mark(CUT_ANSWER);
        tokens = usage?.completion_tokens ?? tokens;
      }
    } catch (failure) {
      if (signal.aborted) answer.mark("Stopped before the end.");
      else answer.fail(failureNote(failure, "The answer broke off: "));
      return signal.aborted ? "Stopped" : "Failed";
    }
    return `${counted(tokens, "token")} in ${duration((performance.now() - began) / 1000)}`;
  }

  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) input.form.requestSubmit();
  });
  snippets.update();
  const form = html(
    "form",
    { class: "card chat", onsubmit: submit, oninput: edited },
    conversation.element,
    refusal,
    message.element,
    html("div", { class: "actions" }, send, restart, outcome),
  );
  const boxes = [system, schema, settings].map((field) => field.element);
  const options = html("div", { class: "card options", oninput: edited }, boxes);
  return {
    element: html("div", { class: "halves" }, form, options, snippets.element),
    leave: () => running?.abort(),
  };
}
