"""The `generate` op: continues, answers or translates each row's prompt."""

import json
import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve_common.heap import give_back
from opserve_protos.callers import UNKNOWN_TEAM
from opserve_protos.dtypes import Array
from opserve_protos.errors import InvalidArgument, TextTooLong
from opserve_protos.metadata import TensorSpec
from opserve_server.base import memory
from opserve_server.base.config.parsing import check_keys, fields_of
from opserve_server.base.errors import StartupError, explaining
from opserve_server.base.side_files import tokenizer_in
from opserve_server.generation.cache_size import DEFAULT_HOST_BYTES, size_cache
from opserve_server.generation.chat import ChatTemplate
from opserve_server.generation.detokenizer import Detokenizer, cleans_up_spaces
from opserve_server.generation.factory import free_memory, open_runner
from opserve_server.generation.generation_config import read_plan
from opserve_server.generation.grammars import Grammar, Vocabulary
from opserve_server.generation.huge_pages import use_huge_pages
from opserve_server.generation.logits_rules import Rules
from opserve_server.generation.metrics import Metrics
from opserve_server.generation.prompt_lookup import PromptLookup
from opserve_server.generation.prompts import INPUT_IDS, MESSAGES, NO_CUT, Prompts
from opserve_server.generation.scheduler import Job, Row, Scheduler
from opserve_server.generation.search import BeamSearch, Sampler
from opserve_server.generation.sequences import OUTPUTS, News, SampledRow, SearchedRow, logprobs_json, to_tensors
from opserve_server.generation.settings import Plan, Settings, given_settings
from opserve_server.generation.tool_calls import TAGGED
from opserve_server.generation.traits import read_traits
from opserve_server.ops.interface import (
    Batching,
    Context,
    DefaultStep,
    ModelInfo,
    Neighbours,
    Op,
    Setup,
    Signature,
    Tensors,
)
from opserve_server.runtime.session import Placement
from opserve_server.runtime.weights import stored_precision
from opserve_server.tokenization.tokenizer import load_tokenizer
from opserve_server.tokenization.tokenizer_config import read_tokenizer_config

# For a model that states no length.
_DEFAULT_LENGTH = 512
# Each request that is being answered takes a thread.
_MAX_REQUESTS = 1024
_CLOSING_S = 1.0
# Parts take cores from the model, so after each a stream pauses, for longer the more requests there are.
_PAUSE_PER_REQUEST_S, _LONGEST_PAUSE_S = 0.012, 0.1


class Generate(Op):
    """Each request waits on its own thread, while the scheduler's runs the model for them all."""

    exact_signature = runs_model = tensor_parallel = True
    ragged_inputs = frozenset({INPUT_IDS})
    # Whether an encoder-decoder searches, though its files do not ask for that.
    _lightseq_defaults = False

    @classmethod
    def default_step(cls, model: ModelInfo) -> DefaultStep | None:
        return DefaultStep("model") if model.generates else None

    @classmethod
    def default_options(cls, neighbours: Neighbours) -> Mapping[str, Any]:
        return {"source": neighbours.settings.source}

    def __init__(self, setup: Setup) -> None:
        options, config = dict(setup.options), setup.settings
        check_keys(options, ["source", *fields_of(Settings)], "")
        if not (source := options.pop("source", None)):
            raise StartupError('it needs a "source", since the model has none')
        settings = given_settings(options, "")
        if config.precision != "fp32":
            raise StartupError(
                f"precision {config.precision} is refused: a model that generates runs as it was exported; "
                "`opserve convert` makes an export with --quantize, or with --precision fp16"
            )
        model = setup.files.model(str(source))
        file = setup.files.tokenizer(config.tokenizer) if config.tokenizer else tokenizer_in(model.folder)
        if file is None:
            raise StartupError(f"there is no tokenizer.json in {model.folder}; name one with --tokenizer")
        self._tokenizer = load_tokenizer(file)
        template = ChatTemplate.find(file.parent, self._tokenizer)
        tokenizer_config = read_tokenizer_config(file.parent)
        self._cleans_up = cleans_up_spaces(file, tokenizer_config.fields)

        placement = Placement(setup.device, setup.threads, config.memory_limit, setup.scratch_dir)
        before = memory.resident_bytes()
        self._runner = runner = open_runner(model, config, placement)
        give_back()
        self._encodes, self.model_precision = bool(model.encoder_files), stored_precision(model.graph)
        self._traits = traits = read_traits(model.folder, runner.vocabulary, encodes=self._encodes)
        searches = self._encodes and self._lightseq_defaults
        bare = Plan(sampling_method="beam_search" if searches else None, truncate=config.truncate)
        own = bare if settings.get("ignore_generation_config") else read_plan(model.folder, runner.vocabulary, bare)
        self._plan, self._bare_plan = own.under(settings), bare.under(settings)
        if settings.get("truncate") and not self._encodes:
            raise StartupError(NO_CUT)
        syntax = template.call_syntax if template else TAGGED
        self._vocabulary = Vocabulary(self._tokenizer, runner.vocabulary, traits.ends, syntax)
        with explaining("", catch=InvalidArgument):
            self._grammar_for(self._plan)
        if traits.length and traits.bound and (config.max_model_len or 0) > traits.length:
            raise StartupError(
                f"--max-model-len is {config.max_model_len}, but the model takes at most {traits.length} tokens: "
                f"{traits.bound}"
            )
        self._size = size = size_cache(
            config.max_num_seqs,
            config.max_model_len,
            beams=self._plan.beams,
            longest=traits.length or _DEFAULT_LENGTH,
            token_bytes=runner.token_bytes,
            free=free_memory(placement, memory.resident_bytes() - before),
            default_bytes=DEFAULT_HOST_BYTES if setup.device == "cpu" else None,
        )
        runner.reserve(size.slots, size.length)
        if setup.device == "cpu":
            use_huge_pages()
        self._demand = setup.demand
        self._prompts = Prompts(
            self._tokenizer,
            template,
            runner.vocabulary,
            traits.pad,
            size.length,
            shares_room=not self._encodes,
            cut_side=tokenizer_config.side("truncation_side", "right"),
        )
        self._pulse_s = config.timeout_s / 10
        # An encoder-decoder's slot has that length for its source, and again for its output.
        metrics = Metrics(setup.metrics, size.slots * size.length * (2 if self._encodes else 1))
        self._scheduler = Scheduler(runner, size.sequences, size.slots, traits.start, metrics)

    def signature(self, incoming: Mapping[str, TensorSpec]) -> Signature:
        return Signature(self._prompts.specs, OUTPUTS)

    def describe_batching(self) -> Batching:
        slots = min(self._size.sequences, _MAX_REQUESTS)
        reason = f"up to {slots} requests take each step together, and come and go between steps"
        return Batching(True, reason, slots, str(self._size))

    def run(self, inputs: Tensors, ctx: Context) -> Tensors:
        [whole] = self._generate(inputs, ctx, streams=False)
        return whole

    def stream(self, inputs: Tensors, ctx: Context) -> Iterator[Tensors]:
        return self._generate(inputs, ctx, streams=True)

    def close(self) -> None:
        self._scheduler.close(_CLOSING_S)
        self._runner.close()

    def _generate(self, inputs: Tensors, ctx: Context, *, streams: bool) -> Iterator[Tensors]:
        plan = self._plan_for(ctx)
        grammar, tools = self._grammar_for(plan), plan.tools if plan.callable_tools else ()
        name, prompts, cut = self._prompts.read(inputs, truncate=plan.truncate, tools=tools)
        ctx.mark_truncated(cut)
        lengths = np.array([len(prompt) for prompt in prompts], np.int64)
        if not self._encodes:
            _check_room(int(lengths.max()), plan)
        streams = streams and not plan.searches
        unwanted = self._demand(ctx.fetch).unwanted
        # A row's number with its news; and in the end None, or why the job failed.
        events = queue.SimpleQueue[tuple[int, News] | Exception | None]()
        left, ended = threading.Event(), threading.Event()

        def on_end(failure: Exception | None) -> None:
            events.put(failure)
            ended.set()

        def row(number: int) -> Row:
            def report(news: News) -> None:
                events.put((number, news))

            prompt = prompts[number]
            context = () if self._encodes or name == MESSAGES else prompt
            if grammar:
                detokenizer = Detokenizer(self._vocabulary, plan.stop, (), calls=grammar.call_reader())
            else:
                detokenizer = Detokenizer(self._tokenizer, plan.stop, context, cleans_up=self._cleans_up)
            ends = () if plan.ignore_eos else self._traits.ends
            most = plan.most_tokens(len(prompt), self._size.length, encoded=self._encodes)
            guide = grammar.guide() if grammar else None
            rules = Rules(plan, prompt, self._traits.start, ends, most, self._tokenizer.bytes_of, guide)
            if plan.searches:
                search = BeamSearch(plan, rules, best_only={"ids", "scores"} <= unwanted)
                return SearchedRow(prompt, search, detokenizer, rules, report)
            sampler = Sampler(plan, rules, number, scores=plan.logprobs is not None or "scores" not in unwanted)
            lookup = PromptLookup(prompt) if plan.prompt_lookup else None
            return SampledRow(prompt, sampler, detokenizer, rules, report, streams, lookup)

        shares = plan.prefix_cache and ctx.team != UNKNOWN_TEAM
        rows, scope = map(row, range(len(prompts))), (ctx.team, plan.cache_salt) if shares else object()
        self._scheduler.submit(job := Job(rows, plan.beams, lambda: ctx.cancelled or left.is_set(), on_end, scope))
        news, unfinished = [News() for _ in prompts], len(prompts)
        try:
            for number, latest in self._await(events, ctx):
                news[number] = news[number].then(latest)
                unfinished -= bool(latest.finish_reason)
                # A reply with no finish_reason has no other way to say so.
                if latest.finish_reason == "length" and "finish_reason" in unwanted:
                    ctx.mark_truncated([number])
                if not unfinished or (streams and events.empty()):
                    counts = {"prompt_tokens": lengths}
                    if "cached_tokens" in ctx.fetch:
                        counts["cached_tokens"] = np.array([*job.hits, *[0] * len(prompts)][: len(prompts)], np.int64)
                    yield self._outputs(news, plan, ctx.fetch) | counts
                    news = [News(scores=old.scores, count=old.count) for old in news]
                    ended.wait(min(_PAUSE_PER_REQUEST_S * (self._scheduler.jobs - 1), _LONGEST_PAUSE_S))
        finally:
            left.set()

    def _await(
        self, events: queue.SimpleQueue[tuple[int, News] | Exception | None], ctx: Context
    ) -> Iterator[tuple[int, News]]:
        """Meanwhile it tells the server, now and then, that the model is still taking steps."""
        turns, due = self._scheduler.turns, time.monotonic() + self._pulse_s
        while True:
            try:
                event = events.get(timeout=max(due - time.monotonic(), 0))
            except queue.Empty:
                pass
            else:
                if event is None:
                    return
                if isinstance(event, Exception):
                    raise event
                yield event
            if time.monotonic() >= due:
                if turns != self._scheduler.turns:
                    ctx.report_progress()
                turns, due = self._scheduler.turns, time.monotonic() + self._pulse_s

    def _plan_for(self, ctx: Context) -> Plan:
        try:
            settings = given_settings(ctx.parameters, "parameters")
        except StartupError as fault:
            raise InvalidArgument(str(fault)) from None
        if settings.get("truncate") and not self._encodes:
            raise InvalidArgument(NO_CUT)
        if settings.get("ignore_generation_config") is False and self._plan.ignore_generation_config:
            raise InvalidArgument("ignore_generation_config is false, but the model was loaded without that file")
        plan = (self._bare_plan if settings.get("ignore_generation_config") else self._plan).under(settings)
        if settings.get("beam_size", 1) > 1 and not (plan.searches or "sampling_method" in settings):
            raise InvalidArgument(
                "beam_size asks for a search, but temperature, topp or min_p asks for sampling; "
                "leave one out, or give sampling_method"
            )
        if plan.max_tokens and settings.get("min_tokens", 0) > plan.max_tokens:
            raise InvalidArgument(f"min_tokens is {plan.min_tokens}, which is above max_tokens, {plan.max_tokens}")
        if plan.beams > self._size.slots:
            raise InvalidArgument(
                f"beam_size is {plan.beams}, but the model's cache holds {self._size.slots} beams in all; "
                "the server's --max-num-seqs can raise that"
            )
        return replace(plan, logprobs=plan.logprobs or 0) if "logprobs" in ctx.fetch else plan

    def _grammar_for(self, plan: Plan) -> Grammar | None:
        plan.check(self._runner.vocabulary)
        return Grammar(plan, self._vocabulary) if plan.constrained else None

    def _outputs(self, news: Sequence[News], plan: Plan, fetch: Sequence[str]) -> dict[str, Array]:
        outputs = to_tensors(news, plan.beams, self._traits.ends[0])
        if plan.logprobs is not None:
            outputs["logprobs"] = np.array([logprobs_json(row.tokens, self._tokenizer) for row in news], object)
        if plan.tools or "tool_calls" in fetch:
            outputs["tool_calls"] = np.array([json.dumps(row.calls, ensure_ascii=False) for row in news], object)
        return outputs


def _check_room(prompt: int, plan: Plan) -> None:
    """These limits count a decoder's prompt."""
    if plan.max_step and prompt >= plan.max_step:
        raise TextTooLong(f"a prompt has {prompt} tokens; max_step, which counts them, is {plan.max_step}")
    if plan.max_length and prompt >= plan.max_length:
        raise TextTooLong(
            f"a prompt has {prompt} tokens; the model's max_length, which counts them, is {plan.max_length}. "
            "Give max_tokens, which replaces that limit"
        )
