"""The ops that a step can name with one word: ours, and those of installed packages."""

import functools

from opserve_server.base.errors import StartupError
from opserve_server.base.op_names import op_entry_points
from opserve_server.ops.audio.transcribe import Transcribe
from opserve_server.ops.image.detect import Detect
from opserve_server.ops.image.image_reader import ImageReader
from opserve_server.ops.infer import Infer
from opserve_server.ops.interface import ModelInfo, Op
from opserve_server.ops.labels.classify import Classify
from opserve_server.ops.passthrough import Copy, Reader, Response, TextResponse
from opserve_server.ops.tables.kv_lookup import KvLookup
from opserve_server.ops.tabular.table_answers import TableAnswers
from opserve_server.ops.tabular.table_reader import TableReader
from opserve_server.ops.text.answer import Answer
from opserve_server.ops.text.id_reader import IdReader
from opserve_server.ops.text.pool import Pool
from opserve_server.ops.text.question_reader import QuestionReader
from opserve_server.ops.text.rerank import Rerank
from opserve_server.ops.text.tag import Tag
from opserve_server.ops.text.text_reader import TextReader
from opserve_server.ops.text.zero_shot import HypothesisReader, ZeroShot

# Within a phase, default steps run in this order. An op that is slow to import is given as module:Class.
BUILT_IN: dict[str, type[Op] | str] = {
    "reader": Reader,
    "image_reader": ImageReader,
    "text_reader": TextReader,
    "question_reader": QuestionReader,
    "hypothesis_reader": HypothesisReader,
    "id_reader": IdReader,
    "table_reader": TableReader,
    "kv_lookup": KvLookup,
    "copy": Copy,
    "infer": Infer,
    "generate": "opserve_server.ops.text.generate:Generate",
    "transcribe": Transcribe,
    "classify": Classify,
    "detect": Detect,
    "tag": Tag,
    "answer": Answer,
    "zero_shot": ZeroShot,
    "rerank": Rerank,
    "pool": Pool,
    "table_answers": TableAnswers,
    "response": Response,
    "text_response": TextResponse,
}


def default_candidates(model: ModelInfo) -> list[str]:
    """The ops to ask for a default step. Only a model that generates pays for importing `generate`."""
    return [name for name in (*BUILT_IN, *installed_ops()) if name != "generate" or model.generates]


@functools.cache
def installed_ops() -> dict[str, str]:
    """The module:Class of each entry point in the group `opserve.ops`."""
    found: dict[str, str] = {}
    for entry in sorted(op_entry_points(), key=lambda entry: entry.name):
        if entry.name in BUILT_IN or found.setdefault(entry.name, entry.value) != entry.value:
            raise StartupError(
                f'the entry point for {entry.value} is named "{entry.name}", as another op is; rename it'
            )
    return found
