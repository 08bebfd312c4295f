// The same call as curl and as Python. They read the API key from a variable, and never hold it.

import { address, apiKey } from "./api.js";
import { fill, html, switcher } from "./dom.js";
import { json } from "./format.js";
import { shortened } from "./results.js";

const VARIABLE = "OPSERVE_API_KEY";
const MAX_SHOWN = 5000;
const MAX_SEARCHED = 500_000;
// Linux takes at most 128 KiB in one argument.
const MAX_ARGUMENT = 30_000;
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };
// OpenAI's client raises on an argument that it does not know. It takes any field in `extra_body`.
const CHAT_ARGUMENTS = ["model", "messages", "stream", "temperature", "top_p", "max_tokens", "stop", "seed"];

/** Stands in JSON text for a file's contents in base64. No JSON holds a bare NUL, so a split finds each name. */
export const fileMark = (name) => `\0${name}\0`;

/** `snippets()` gives the code by language, or throws if the form has a mistake. */
export function snippetsView(snippets) {
  let language = "curl";
  let text = "";
  const code = html("pre", { tabindex: 0 });
  const copy = html("button", { type: "button", "aria-live": "polite", onclick: copyText });
  const languages = switcher("Language", ["curl", "Python"], (chosen) => {
    language = chosen;
    update();
  });

  function update() {
    try {
      text = snippets()[language];
      fill(code, abridged(text));
    } catch (mistake) {
      text = "";
      fill(code, html("i", { class: "muted" }, mistake.message));
    }
    copy.disabled = !text;
    fill(copy, "Copy");
  }

  // navigator.clipboard is missing from a page that came over plain HTTP from another machine.
  function copyText() {
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      fill(copy, "Copied");
    };
    document.addEventListener("copy", supply);
    document.execCommand("copy");
    document.removeEventListener("copy", supply);
  }

  const head = html("div", { class: "heading" }, languages, copy);
  return {
    element: html("div", { class: "card snippets", role: "group", "aria-label": "The same call" }, head, code),
    update,
  };
}

/** Files in base64 and long tensors are cut short on the page. Copy gives all of them. */
function abridged(text) {
  // The pattern would overflow the stack on megabytes.
  if (text.length > MAX_SEARCHED) return shortened(text, MAX_SHOWN);
  const parts = text.split(/([\w+/=]{200,}|[-\d.,[\] ]{600,})/);
  return parts.map((part, index) => shortened(part, index % 2 ? 40 : MAX_SHOWN));
}

/** `body` is JSON text, which may hold file marks. */
export function predictionSnippets(path, body) {
  const authorization = apiKey.get() ? `, "Authorization": "Bearer " + os.environ["${VARIABLE}"]` : "";
  const parts = body.split("\0");
  const modules = [parts.length > 1 && "base64", "json", apiKey.get() && "os", "urllib.request"].filter(Boolean);
  const readFile = (name) => `base64.b64encode(open(${JSON.stringify(name)}, "rb").read()).decode()`;
  const Python = `import ${modules.join(", ")}

url = ${JSON.stringify(address(path))}
headers = {"Content-Type": "application/json"${authorization}}
body = ${parts.map((part, index) => (index % 2 ? readFile(part) : asPython(part))).join("")}
request = urllib.request.Request(url, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request) as reply:
    print(json.load(reply))
`;
  return { curl: curl(path, body, ""), Python };
}

export function chatSnippets(path, body) {
  const fields = (known) =>
    Object.fromEntries(Object.entries(body).filter(([key]) => CHAT_ARGUMENTS.includes(key) === known));
  const extra = Object.keys(fields(false)).length > 0 && { extra_body: fields(false) };
  const key = apiKey.get() ? `os.environ["${VARIABLE}"]` : '"unused"';
  const Python = `${apiKey.get() ? "import os\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${JSON.stringify(address("v1"))}, api_key=${key})
body = ${asPython(json({ ...fields(true), ...extra }))}
for chunk in client.chat.completions.create(**body):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
`;
  return { curl: curl(path, json(body), "-N "), Python };
}

function curl(path, body, flags) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const lines = [
    // Otherwise curl reads the brackets of an IPv6 address as a pattern.
    `curl ${flags}${location.host.startsWith("[") ? "-g " : ""}${quoted(address(path))}`,
    "-H 'Content-Type: application/json'",
    ...(apiKey.get() ? [`-H "Authorization: Bearer $${VARIABLE}"`] : []),
  ];
  const command = (data) => `${[...lines, data].join(" \\\n  ")}\n`;
  const parts = body.split("\0");
  if (parts.length === 1) {
    // No line of valid JSON is "END".
    return command(body.length > MAX_ARGUMENT ? `--data-binary @- <<'END'\n${body}\nEND` : `-d ${quoted(body)}`);
  }
  const write = (part, index) =>
    index % 2
      ? `base64 < ${quoted(part)} | tr -d '\\n'`
      : `printf %s ${quoted(`${index > 0 ? '"' : ""}${part}${index < parts.length - 1 ? '"' : ""}`)}`;
  return `{\n  ${parts.map(write).join("\n  ")}\n} | ${command("--data-binary @-")}`;
}

/** Numbers keep their spelling. Strings are written again, since Python lacks JSON's escape for a slash. */
function asPython(jsonText) {
  return jsonText.replace(
    /"[^"\\]*(?:\\.[^"\\]*)*"|true|false|null/g,
    (token) => PYTHON_WORDS[token] ?? JSON.stringify(JSON.parse(token)),
  );
}
