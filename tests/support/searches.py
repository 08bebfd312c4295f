"""Generation written the plain, slow way, over a model's NumPy twin."""

import numpy as np

from tests.support.generators import END


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def greedy(twin, prompt, most, *, presence=0.0, frequency=0.0, end=END):
    ids = []
    while len(ids) < most and ids[-1:] != [end]:
        logits = twin(prompt, ids)
        counts = np.bincount(np.array(ids, int), minlength=len(logits))
        ids.append(int((logits - frequency * counts - presence * (counts > 0)).argmax()))
    return ids


def beam_search(twin, prompt, most, width, *, penalty=0.6, diversity=0.0):
    """Scores with their ids, best first. Every token is a candidate at every step."""
    live, finished = [(0.0, [])], []
    for length in range(1, most + 1):
        divisor, candidates = ((5 + length) / 6) ** penalty, []
        for total, ids in live:
            totals = total + log_softmax(twin(prompt, ids))
            for rank, token in enumerate(np.argsort(-totals).tolist()):
                candidates.append((totals[token] / divisor - diversity * rank, totals[token], [*ids, token]))
        candidates.sort(reverse=True)
        finished += [(total / divisor, ids) for _, total, ids in candidates[:width] if ids[-1] == END or length == most]
        finished = sorted(finished, reverse=True)[:width]
        live = [(total, ids) for _, total, ids in candidates if ids[-1] != END][:width]
        if len(finished) == width and max(live)[0] / divisor <= finished[-1][0]:
            break
    return finished


def unpadded(ids, end=END):
    """Up to the first end id, which stays."""
    ids = list(map(int, ids))
    return ids[: ids.index(end) + 1] if end in ids else ids
