// Turns successive readings of /metrics into what happened between them.

export const WINDOW_S = 60;

const LINE = /^opserve_(\w+)\{(.*)\} (\S+)$/gm;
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
  /** The growth between readings, oldest first, each as `{at, growth}`. */
  intervals = [];
  #at;
  #values = new Map();
  #upstreams = new Set();

  /** `at` is in seconds. */
  read(text, at) {
    const samples = [...text.matchAll(LINE)].map(parseLine);
    const grown = [];
    for (const sample of samples) {
      const before = this.#values.get(sample.series) ?? 0;
      this.#values.set(sample.series, sample.value);
      // What a server counted before we first heard from it is not recent. A count that fell has begun anew.
      if (sample.value !== before && this.#upstreams.has(sample.labels.upstream)) {
        grown.push({ ...sample, value: sample.value - (sample.value < before ? 0 : before) });
      }
    }
    for (const sample of samples) this.#upstreams.add(sample.labels.upstream);
    // Only series that grew are kept, but a quantile needs the empty buckets below them too.
    const busy = new Set(grown.map((sample) => sample.labels.model));
    const buckets = samples.filter((sample) => sample.labels.le && busy.has(sample.labels.model));
    const growth = new Samples([...grown, ...buckets.map((sample) => ({ ...sample, value: 0 }))], at - this.#at);
    if (growth.seconds <= WINDOW_S) this.intervals.push({ at, growth });
    this.intervals = this.intervals.filter((interval) => interval.at >= at - WINDOW_S);
    [this.now, this.#at] = [new Samples(samples), at];
  }

  /** The growth over about the last `seconds`. */
  recent(seconds) {
    const parts = this.intervals.filter(({ at }) => at > this.#at - seconds).map(({ growth }) => growth);
    return new Samples(
      parts.flatMap((part) => part.list),
      parts.reduce((total, part) => total + part.seconds, 0),
    );
  }
}

function parseLine([, name, labelText, value]) {
  const pairs = [...labelText.matchAll(LABEL)].map(([, key, text]) => [key, text.replace(/\\(.)/g, "$1")]);
  return { series: name + labelText, name, labels: Object.fromEntries(pairs), value: Number(value) };
}
