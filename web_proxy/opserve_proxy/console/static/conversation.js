// A chat's log. It follows a growing answer only while the reader is at its end.

import { html } from "./dom.js";

// Browsers round scroll positions.
const SLACK_PX = 4;

export function conversationView() {
  const log = html("div", { class: "log", role: "log", "aria-label": "Conversation", tabindex: 0 });
  const toEnd = () => (log.scrollTop = log.scrollHeight);

  function following(change) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight <= SLACK_PX;
    change();
    if (atEnd) toEnd();
  }

  // An element forgets its scroll position while it is off the page.
  let wasShown = false;
  new ResizeObserver(() => {
    if (!wasShown) toEnd();
    wasShown = log.clientHeight > 0;
  }).observe(log);

  return {
    element: log,
    clear: () => log.replaceChildren(),
    /** Adds a question, and gives the means to write its answer. */
    ask(question) {
      const text = html("p");
      const answer = html("div", { class: "assistant" }, text);
      log.append(html("div", { class: "user" }, html("p", {}, question)), answer);
      toEnd();
      log.scrollIntoView({ block: "nearest" });
      return {
        write: (piece) => following(() => text.append(piece)),
        mark: (words) => following(() => answer.append(html("p", { class: "notice" }, words))),
        fail(note) {
          answer.append(note);
          toEnd();
          note.scrollIntoView({ block: "center" });
        },
      };
    },
  };
}
