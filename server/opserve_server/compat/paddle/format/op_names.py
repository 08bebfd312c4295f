"""Paddle Serving's names for ops: general_infer up to 0.7, and GeneralInferOp from 0.8."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opserve_server.base.config.schema import StepConfig

_LOOKUP = "kv_lookup"
_OPS = (
    ("general_reader", "GeneralReaderOp", "reader"),
    ("general_infer", "GeneralInferOp", "infer"),
    ("general_response", "GeneralResponseOp", "response"),
    # It never tokenised, as our text_reader does.
    ("general_text_reader", "GeneralTextReaderOp", "id_reader"),
    ("general_text_response", "GeneralTextResponseOp", "text_response"),
    ("general_copy", "GeneralCopyOp", "copy"),
    # A table says itself whether its rows are quantised.
    ("general_dist_kv_infer", "GeneralDistKVInferOp", _LOOKUP),
    ("general_dist_kv_quant_infer", "GeneralDistKVQuantInferOp", _LOOKUP),
)
PADDLE_NAMES = {name: ours for *theirs, ours in _OPS for name in theirs}
_INFER_OPTIONS = ("source", "inputs", "outputs")


def in_our_names(steps: Sequence[StepConfig]) -> list[StepConfig]:
    """A step keeps the name that it would have had, so that `after` and messages use what the user wrote."""
    seen, translated = Counter[str](), []
    for step in steps:
        if step.op not in PADDLE_NAMES:
            translated.append(step)
            continue
        seen[step.op] += not step.name
        name = step.name or (step.op if seen[step.op] == 1 else f"{step.op}_{seen[step.op]}")
        ours = replace(step, op=PADDLE_NAMES[step.op], name=name)
        if ours.op == _LOOKUP:
            # Paddle's op looks the rows up, and also runs the model.
            for_infer = {key: value for key, value in step.options.items() if key in _INFER_OPTIONS}
            for_lookup = {key: value for key, value in step.options.items() if key not in for_infer}
            translated.append(
                replace(ours, name=f"{name}_lookup", rename={}, options={"missing": "zeros"} | for_lookup)
            )
            ours = replace(ours, op="infer", after=None, options=for_infer)
        translated.append(ours)
    return translated
