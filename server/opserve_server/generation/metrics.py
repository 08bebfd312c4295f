"""What a model that generates reports to /metrics."""

from opserve_server.base.op_metrics import OpMetrics


class Metrics:
    def __init__(self, metrics: OpMetrics, capacity: int) -> None:
        self.prompt_tokens = metrics.counter("prompt_tokens", "Tokens in the prompts that were admitted")
        self.cached_tokens = metrics.counter("cached_prompt_tokens", "Prompt tokens that the cache already held")
        self.generated_tokens = metrics.counter("generated_tokens", "Tokens that were generated; beams count as one")
        self.first_token = metrics.histogram("time_to_first_token_seconds", "From a row's arrival to its first token")
        self.later_tokens = metrics.histogram("time_between_tokens_seconds", "From a row's token to its next")
        self.used_tokens = metrics.gauge("cache_used_tokens", "Positions of the cache that running sequences hold")
        metrics.gauge("cache_capacity_tokens", "Positions that the cache has").set(capacity)
