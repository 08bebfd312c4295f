"""/v1/audio/transcriptions and /v1/audio/translations, to and from a request for a recording's text."""

import base64
import contextlib
import html
import io
import json
import math
from typing import Any

import numpy as np
from flask import Response
from werkzeug.datastructures import FileStorage
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from opserve_common.languages import LANGUAGE_NAMES
from opserve_protos import messages
from opserve_protos.errors import InvalidArgument
from opserve_protos.metadata import ModelMetadata
from opserve_protos.validation import what_it_takes
from opserve_protos.wording import shown
from opserve_proxy.dialects.openai.errors import BadParameter
from opserve_proxy.dialects.openai.fields import Fields, NoOps
from opserve_proxy.replies import json_reply

_EXAMPLE = "curl -F file=@speech.wav -F model=whisper"
_MAX_FIELDS, _MAX_FIELD_BYTES = 64, 2**19
_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_NO_OPS: NoOps = {"stream": ["false"], "timestamp_granularities": [["segment"]], "user": [...]}


def parse_form(body: bytes, content_type: str) -> dict[str, Any]:
    """A file's value is its bytes, and that of a field NAME[] is a list. An empty field is one left out."""
    kind, options = parse_options_header(content_type)
    if kind.lower() != "multipart/form-data":
        raise InvalidArgument(f"Content-Type is {shown(kind)}; expected multipart/form-data, as from {_EXAMPLE}")
    parser = FormDataParser(lambda *_, **__: io.BytesIO(), _MAX_FIELD_BYTES, silent=False, max_form_parts=_MAX_FIELDS)
    try:
        _, fields, files = parser.parse(io.BytesIO(body), kind.lower(), len(body), options)
    except RequestEntityTooLarge:
        raise InvalidArgument(
            f"the form has more than {_MAX_FIELDS} fields, or one of more than {_MAX_FIELD_BYTES} bytes that is not "
            f"sent as a file; expected a form as from {_EXAMPLE}"
        ) from None
    except ValueError as fault:
        raise InvalidArgument(f"the body is not a whole form ({fault}); expected one as from {_EXAMPLE}") from None
    form: dict[str, Any] = {}
    for key, sent in [*fields.items(multi=True), *files.items(multi=True)]:
        value = sent.read() if isinstance(sent, FileStorage) else sent or None
        name = (key or "").removesuffix("[]")
        is_list = name != key or name == "timestamp_granularities"
        if name in form and not (is_list and isinstance(form[name], list)):
            raise BadParameter(name, f"the form has the field {shown(name)} twice; send one file in each request")
        form[name] = [*form.get(name, ()), value] if is_list else value
    with contextlib.suppress(KeyError, TypeError, ValueError):
        form["temperature"] = float(form["temperature"])
    return form


class Transcription:
    def __init__(self, task: str, form: Fields) -> None:
        if not isinstance(file := form.get("file"), bytes):
            form.refuse("file", f"an uploaded audio file, as from {_EXAMPLE}")
        self._audio = np.array([base64.b64encode(file).decode()], object)
        self._format = form.choice("response_format", _FORMATS, "json")
        self._parameters = {"task": task, "temperature": form.number("temperature", 0, 1)}
        for key in ("language", "prompt"):
            self._parameters[key] = (
                text if isinstance(text := form.get(key), str | None) else form.refuse(key, "a text")
            )
        form.finish(_NO_OPS)
        if form.get("timestamp_granularities") and self._format in ("json", "text"):
            form.refuse("response_format", '"verbose_json", since timestamp_granularities is set')

    def request(self, model: ModelMetadata, request_id: str) -> messages.Request:
        fetch = ("text", "language", "duration_s", *(() if self._format in ("json", "text") else ["segments"]))
        if "audio" not in model.inputs or not model.outputs.keys() >= set(fetch):
            raise BadParameter("model", f"model {shown(model.name)} does not transcribe audio: {what_it_takes(model)}")
        parameters = {key: value for key, value in self._parameters.items() if value is not None}
        return messages.Request(model.name, "", {"audio": self._audio}, fetch, parameters, request_id)

    def reply(self, response: messages.Response) -> Response:
        row = {name: array[0] for name, array in response.outputs.items()}
        if self._format == "text":
            return _plain(row["text"] + "\n", "text/plain")
        if self._format in ("srt", "vtt"):
            return _subtitles(json.loads(row["segments"]), self._format)
        duration = round(float(row["duration_s"]), 3)
        document = {"text": row["text"], "usage": {"type": "duration", "seconds": math.ceil(duration)}}
        if self._format == "verbose_json":
            # OpenAI names the language of the text, and not that of the speech.
            code = "en" if (task := self._parameters["task"]) == "translate" else row["language"]
            document |= {"task": task, "language": LANGUAGE_NAMES.get(code, code), "duration": duration}
            document["segments"] = json.loads(row["segments"])
        return json_reply(document | ({"truncated_rows": response.truncated_rows} if response.truncated_rows else {}))


def _subtitles(segments: list[dict[str, Any]], kind: str) -> Response:
    cues = ["WEBVTT\n\n"] if kind == "vtt" else []
    for number, segment in enumerate((segment for segment in segments if segment["text"].strip()), 1):
        times = f"{_clock(segment['start'])} --> {_clock(segment['end'])}"
        # A blank line would end the cue, and an arrow would start another.
        text = " ".join(segment["text"].split())
        if kind == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n\n")
        else:
            cues.append(f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '-- >')}\n\n")
    return _plain("".join(cues), "text/vtt" if kind == "vtt" else "text/plain")


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _plain(text: str, kind: str) -> Response:
    return Response(text, content_type=f"{kind}; charset=utf-8", headers={"X-Content-Type-Options": "nosniff"})
