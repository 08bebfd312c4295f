"""`transcribe` against transformers: on a tiny random Whisper in CI, and on whisper-tiny before a release."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from opserve_server.ops.audio.decoding import decode
from tests.support.audio import FORMATS, audio_file, tone, wav_file
from tests.support.openai_api import connect
from tests.support.servers import FREE_PORTS, ROOT

pytestmark = pytest.mark.real
SENTENCE = "The weather is very nice today, and we are going to the park."
STORY = (
    "The council met on Monday and voted to repair the old bridge. It has been closed since the flood last winter. "
    "Many people in the town have to drive for an hour to get to work. The children take a boat to school. "
    "The work will start in the spring, and it should be finished before the end of the year. "
    "Some of the money will come from the government, and the rest from a new tax on parking. "
    "Not everybody is happy about that. The owner of the book shop says that her customers will stay at home. "
    "The council will meet again next month."
)
SHORT = [{}, {"language": "de"}, {"prompt": "Weather, parks."}, {"task": "translate", "language": "fr"}]
LONG = [{"timestamps": True}, {"timestamps": True, "prompt": "A bridge.", "language": "en"}]


def spoken(text, voice="en-us"):
    return subprocess.check_output(["espeak-ng", "-v", voice, "-s", "140", "--stdout", text])


def reference(cases, scratch, folder=None):
    for number, (file, _) in enumerate(cases):
        np.save(scratch / f"{number}.npy", decode(file, 16000, lambda seconds: None, "it"))
    job = {"folder": folder, "cases": [(scratch / f"{number}.npy", case[1]) for number, case in enumerate(cases)]}
    command = [ROOT / ".venv-reference/bin/python", Path(__file__).with_name("reference_speech.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(job, default=str), text=True))


def assert_same_transcripts(server, cases, answers):
    with server.client() as client:
        for (file, parameters), answer in zip(cases, answers, strict=True):
            result = client.predict({"audio": file}, parameters=parameters)
            assert result["text"][0] == answer["text"] != "", parameters
            if parameters.get("timestamps"):
                times = [[at["start"], at["end"]] for at in json.loads(result["segments"][0])]
                np.testing.assert_allclose(times, np.minimum(answer["times"], result["duration_s"][0]), atol=0.011)


def test_a_tiny_whisper_converts_and_gives_transformers_transcripts(launch, serve, tmp_path):
    sound = tone(70) * tone(70, hertz=0.3) + np.random.default_rng(0).normal(0, 0.05, 70 * 16000)
    cases = [(wav_file(sound[:50000]), asked) for asked in SHORT] + [(wav_file(sound), asked) for asked in LONG]
    answers = reference(cases, tmp_path, tmp_path / "original")
    command = launch("convert", tmp_path / "original", tmp_path / "whisper")
    assert command.process.wait(170) == 0, command.log
    assert_same_transcripts(serve("--no-proxy", "--model", tmp_path / "whisper"), cases, answers)


@pytest.mark.release
@pytest.mark.timeout(900)
def test_whisper_tiny_serves_from_its_name_and_gives_transformers_transcripts(launch, tmp_path):
    short, french = spoken(SENTENCE), spoken("Bonjour, je voudrais un café et un verre d'eau, s'il vous plaît.", "fr")
    cases = [(short, asked) for asked in (*SHORT[:3], {"timestamps": True})] + [(french, SHORT[3])]
    cases += [(spoken(STORY), asked) for asked in LONG]
    answers = reference(cases, tmp_path)
    assert answers[-1]["times"][-1][1] > 30
    server = launch("serve", "hf:openai/whisper-tiny", *FREE_PORTS).ready(600)
    assert_same_transcripts(server, cases, answers)
    create = connect(server).audio.transcriptions.create
    for kind in FORMATS:
        assert "going to the park" in create(model="whisper-tiny", file=audio_file(short, kind)).text, kind
