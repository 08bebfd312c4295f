// Turns successive readings of the servers' metrics into what happened between them.

export const WINDOW_S = 60;

const LINE = /^opserve_(\w+)(?:\{(.*)\})? (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

/** Samples of metrics: either their values, or how much they grew in `seconds`. */
class Samples {
  constructor(list, seconds) {
    Object.assign(this, { list, seconds });
  }

  where(labels) {
    const wanted = Object.entries(labels);
    const list = this.list.filter((sample) => wanted.every(([key, value]) => sample.labels[key] === value));
    return new Samples(list, this.seconds);
  }

  has(name) {
    return this.list.some((sample) => sample.name === name);
  }

  sum(name) {
    return this.list.reduce((total, sample) => (sample.name === name ? total + sample.value : total), 0);
  }

  rate(name) {
    return this.sum(name) / this.seconds;
  }

  /** Of a histogram. NaN if it is empty. */
  mean(name) {
    return this.sum(`${name}_sum`) / this.sum(`${name}_count`);
  }

  /** Interpolates within a bucket, as Prometheus does. NaN if the histogram is empty. */
  quantile(name, share) {
    const counts = new Map();
    for (const { labels, value } of this.list.filter((sample) => sample.name === `${name}_bucket`)) {
      const bound = Number(labels.le.replace("Inf", "Infinity"));
      counts.set(bound, (counts.get(bound) ?? 0) + value);
    }
    const rank = share * counts.get(Infinity);
    let [low, below] = [0, 0];
    for (const [high, count] of [...counts].sort(([a], [b]) => a - b)) {
      if (count >= rank) return high === Infinity ? low : low + ((high - low) * (rank - below)) / (count - below);
      [low, below] = [high, count];
    }
    return NaN;
  }
}

export class Traffic {
  /** The values at the last reading. */
  now = new Samples([]);
  /**
   * Oldest first, each as `{at, growth, levels}`: the growth since the reading before, and the values of ops' metrics.
   * A gap lasts 0 seconds, and has no rate.
   */
  intervals = [];
  // By endpoint: when its server started, and when it last answered, with what values.
  #servers = new Map();
  // The time of the last reading, and how far the readings lag behind this page's clock.
  #at;
  #lag;
  #interrupted = true;
  // What came before a gap or a restart belongs in no figure for the present.
  #since;

  /** Each server has an `endpoint`, and `metrics` unless it was silent. `at` is in seconds since 1970. */
  read(servers, at) {
    const readings = servers.filter((server) => server.metrics).map((server) => this.#compare(server, at));
    const unbroken = readings.some((reading) => reading.continues);
    const ages = readings.filter((reading) => reading.isNew).map((reading) => reading.age);
    if (!unbroken) this.intervals.push({ at, growth: new Samples([], 0), levels: new Samples([]) });
    if (!unbroken || ages.length) this.#since = at;
    this.now = new Samples(readings.flatMap((reading) => reading.samples));
    if (unbroken || ages.length) {
      const grown = readings.flatMap((reading) => reading.grown);
      // Only series that grew are kept, but a quantile needs the empty buckets below them too.
      const busy = new Set(grown.map((sample) => sample.labels.model));
      const buckets = this.now.list.filter((sample) => sample.labels.le && busy.has(sample.labels.model));
      const seconds = unbroken ? at - this.#at : Math.max(...ages, 1);
      const growth = new Samples([...grown, ...buckets.map((sample) => ({ ...sample, value: 0 }))], seconds);
      const levels = new Samples(this.now.list.filter(({ name, labels }) => name.startsWith("op_") && !labels.le));
      this.intervals.push({ at, growth, levels });
    }
    this.intervals = this.intervals.filter((interval) => interval.at >= at - WINDOW_S);
    [this.#at, this.#lag, this.#interrupted] = [at, Date.now() / 1000 - at, false];
  }

  /** Call it when a reading fails or is skipped. Nobody can tell when the traffic since the last one came. */
  interrupt() {
    this.#interrupted = true;
    this.#since = Infinity;
  }

  /** The right edge of a plot, which moves on through an outage. */
  get end() {
    return this.#interrupted ? Date.now() / 1000 - this.#lag : this.#at;
  }

  /** The present values. There are none if the last reading failed. */
  get levels() {
    return this.#interrupted ? new Samples([]) : this.now;
  }

  /** The growth over about the last `seconds`. */
  recent(seconds) {
    const parts = this.intervals.filter(({ at }) => at > this.#at - seconds && at >= this.#since);
    return new Samples(
      parts.flatMap(({ growth }) => growth.list),
      parts.reduce((total, { growth }) => total + growth.seconds, 0),
    );
  }

  /** All that a server has counted is recent only if it has just started, while this page was open. */
  #compare({ endpoint, metrics }, at) {
    const samples = [...metrics.matchAll(LINE)].map(parseLine);
    const startedAt = new Samples(samples).sum("start_time_seconds");
    const before = this.#servers.get(endpoint);
    this.#servers.set(endpoint, {
      startedAt,
      at,
      values: new Map(samples.map(({ series, value }) => [series, value])),
    });
    const [same, age] = [before?.startedAt === startedAt, at - startedAt];
    const continues = same && before.at === this.#at && !this.#interrupted;
    const isNew = !same && this.#at !== undefined && age <= WINDOW_S;
    const grown = (continues || isNew ? samples : [])
      .map((sample) => ({ ...sample, value: sample.value - ((continues && before.values.get(sample.series)) || 0) }))
      .filter((sample) => sample.value > 0);
    return { samples, grown, continues, isNew, age };
  }
}

function parseLine([, name, labelText = "", value]) {
  const pairs = [...labelText.matchAll(LABEL)].map(([, key, text]) => [key, text.replace(/\\(.)/g, "$1")]);
  return { series: name + labelText, name, labels: Object.fromEntries(pairs), value: Number(value) };
}
