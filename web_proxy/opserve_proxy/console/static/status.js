// What the servers say of themselves and their models. A state is a badge's `[tone, words]`.

/** The statuses of each model, by its name, from every server that answered. */
export function modelsOf(servers) {
  const statuses = servers.flatMap(({ endpoint, models }) => models.map((status) => ({ ...status, endpoint })));
  return Map.groupBy(statuses, (status) => status.name);
}

/** The same models, when no server answers for them. */
export function unconfirmed(models) {
  const doubt = (status) => ({ ...status, state: "unknown", error: "", note: "" });
  return new Map([...models].map(([name, statuses]) => [name, statuses.map(doubt)]));
}

export function serverState(servers) {
  const ready = servers.filter((server) => server.ready).length;
  if (ready === servers.length) return ["ready"];
  return ["doubtful", ready ? `${ready} of ${servers.length} ready` : "not ready"];
}

/** One status for each version, oldest first. Where the servers differ, it is that of one that can answer. */
export function versionsOf(statuses) {
  const groups = [...Map.groupBy(statuses, (status) => status.version).values()];
  return groups.map((group) => group.find(isReady) ?? group.find(canAnswer) ?? group[0]).sort((a, b) => a.version - b.version);
}

export const isReady = (status) => status?.state === "ready";

/** One that is unloaded loads when it is called or described. */
export const canAnswer = (status) => isReady(status) || status?.state === "unloaded";

/** The version that takes calls which name none or, if there is no such version, the newest. */
export const defaultOf = (versions) => versions.findLast((status) => status.default) ?? versions.at(-1);

export function versionState({ state, error }) {
  return state === "ready" && error ? ["doubtful", "earlier copy"] : [state, state];
}

/** The distinct texts in `field`. Each follows the versions that it is about and, unless all say it, the servers. */
export function remarks(statuses, field) {
  const distinct = (some, key) => [...new Set(some.map((status) => status[key]))];
  const groups = Map.groupBy(statuses, (status) => status[field]);
  groups.delete("");
  return [...groups].map(([text, group]) => {
    const [versions, servers] = [distinct(group, "version").filter(Boolean), distinct(group, "endpoint")];
    const which = versions.length ? `Version ${versions.join(", ")}` : "The model";
    const where = servers.length < distinct(statuses, "endpoint").length ? ` at ${servers.join(", ")}` : "";
    return `${which}${where}: ${text}`;
  });
}
