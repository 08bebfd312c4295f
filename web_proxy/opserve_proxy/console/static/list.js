// The list of models: links where there is room, and a menu on a phone.

import { html, redraw } from "./dom.js";
import { number } from "./format.js";
import { link } from "./model.js";
import { HEADLINE_S, requestRate } from "./plots.js";
import { defaultOf, versionsOf, versionState } from "./status.js";

export function listModels(nav, models, chosen, traffic) {
  const [menu, links] = nav.children;
  const states = [...models].map(([name, statuses]) => [name, ...versionState(defaultOf(versionsOf(statuses)))]);
  redraw(menu, states, () => states.map(option));
  menu.onchange = () => (location.hash = link(menu.value));
  if (menu.value !== chosen) menu.value = chosen;

  redraw(links, [...models.keys()], (names) => names.map(entry));
  const recent = traffic.recent(HEADLINE_S);
  states.forEach(([model, tone, words], index) => {
    const [element, rate] = [links.children[index], requestRate(recent.where({ model }))];
    element.className = tone;
    element.ariaCurrent = model === chosen ? "page" : null;
    redraw(element.lastChild, tone !== "ready" ? words : rate ? `${number(rate)}/s` : "", String);
  });
}

const option = ([name, tone, words]) => html("option", { value: name }, name, tone !== "ready" && ` (${words})`);
const entry = (name) => html("a", { href: link(name) }, html("span", { class: "name" }, name), html("span"));
