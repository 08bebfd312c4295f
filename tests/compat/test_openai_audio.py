"""/v1/audio, through the `openai` client, on a Whisper that follows a script."""

import json
import subprocess

import openai
import pytest

from tests.support.audio import audio_file, save_whisper, tone, wav_file
from tests.support.openai_api import connect, refusal
from tests.support.servers import FREE_PORTS, OPSERVE, Server, write_config

pytestmark = pytest.mark.slow
WAV = wav_file(tone(0.9))
SCRIPT = {
    "<|notimestamps|>": ["Ġworld"],
    "Ġworld": ["<|endoftext|>"],
    "Ġhello": ["Ġ<b>"],
    "Ġ<b>": ["<|0.80|>"],
    "<|0.80|>": ["<|endoftext|>"],
    "<|0.50|>": ["Ġbonjour"],
    "Ġbonjour": ["<|endoftext|>"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    save_whisper(folder / "whisper", SCRIPT)
    config = write_config(folder, {"whisper": {"source": "whisper"}, "iris": {"source": "builtin:example"}})
    server = Server("serve", *FREE_PORTS, "--config", config, "--proxy-processes", 1)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(scope="module")
def audio(server):
    return connect(server).audio


def test_each_response_format(audio):
    def ask(kind, **options):
        return audio.transcriptions.create(model="whisper", file=WAV, response_format=kind, **options)

    assert (ask("json").text, ask("json").usage.seconds, ask("text")) == ("world", 1, "world\n")
    assert ask("srt") == "1\n00:00:00,000 --> 00:00:00,800\nhello <b>\n\n"
    assert ask("vtt") == "WEBVTT\n\n00:00:00.000 --> 00:00:00.800\nhello &lt;b&gt;\n\n"
    verbose = ask("verbose_json", language="fr", temperature=0, timestamp_granularities=["segment"], stream=False)
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.duration, verbose.segments[0].end) == ("french", 0.9, 0.8)


def test_the_predict_command_sends_a_recording(server, tmp_path):
    (file := tmp_path / "speech.FLAC").write_bytes(audio_file(WAV, "flac"))
    command = [*OPSERVE, "predict", "whisper", "--file", file, "--fetch", "text", "--server", server.grpc]
    assert json.loads(subprocess.check_output(command)) == {"result": {"text": ["world"]}}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_translation_asks_for_that_task(audio):
    file = ("misnamed.wav", audio_file(WAV, "mp3"))
    assert audio.translations.create(model="whisper", file=file, response_format="verbose_json").text == "bonjour"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"file": WAV[:999]}, "the audio is cut short"),
        ({"file": b""}, "the audio is empty"),
        ({"model": "iris"}, 'model "iris" does not transcribe audio'),
        ({"language": "Klingon"}, 'language is "Klingon"'),
        ({"prompt": "hello " * 8}, "prompt has more than 7 tokens"),
        ({"temperature": 1.5}, "temperature is 1.5"),
        ({"stream": True}, '"stream"'),
        ({"include": ["logprobs"]}, '"include"'),
        ({"chunking_strategy": "auto"}, '"chunking_strategy"'),
        ({"response_format": "diarized_json"}, 'response_format is "diarized_json"'),
        ({"timestamp_granularities": ["word"], "response_format": "verbose_json"}, '"timestamp_granularities"'),
        ({"timestamp_granularities": ["segment"]}, 'expected "verbose_json"'),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(audio, arguments, cause):
    call = {"model": "whisper", "file": WAV} | arguments
    assert cause in refusal(openai.BadRequestError, audio.transcriptions.create, **call)["message"]


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        ("application/json", b"{}", "expected multipart/form-data"),
        ("multipart/form-data", b"", "not a whole form"),
        ("multipart/form-data; boundary=x", b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\na', "whole"),
        (
            "multipart/form-data; boundary=x",
            b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\nspeech.wav\r\n--x--\r\n',
            'file is "speech.wav"; expected an uploaded audio file',
        ),
    ],
)
def test_a_body_that_is_no_upload_says_how_to_send_one(server, kind, body, cause):
    reply = server.request("POST", "/v1/audio/transcriptions", body, {"Content-Type": kind})
    assert reply.status == 400
    assert cause in json.loads(reply.body)["error"]["message"]
