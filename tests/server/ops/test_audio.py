"""`transcribe` and its decoder of audio files. tests/real compares the transcripts with transformers'."""

import io
import json

import av
import numpy as np
import pytest

from opserve_protos.errors import InvalidArgument
from opserve_server.base.errors import StartupError
from opserve_server.ops.audio.decoding import decode
from tests.support.audio import FORMATS, audio_file, save_whisper, tone, wav_file

WAV = wav_file(tone(0.5))


def decoded(file, check=lambda seconds: None):
    return decode(file, 16000, check, "it")


def assert_is_tone(samples, seconds):
    assert len(samples) / 16000 == pytest.approx(seconds, abs=0.08)
    assert np.abs(np.fft.rfft(samples[:4000], 16000)).argmax() == pytest.approx(440, abs=1)


@pytest.fixture
def whisper(pipeline, tmp_path):
    def make(script=None, options=None, **generation):
        save_whisper(tmp_path, script, **generation)
        return pipeline(source=".", pipeline=options and [{"op": "transcribe", **options}])

    return make


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_gives_the_same_sound(kind):
    assert_is_tone(decoded(audio_file(WAV, kind)), 0.5)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (12345, 3), (96000, 12)])
def test_any_rate_and_channels_give_the_mean_at_16_khz(rate, channels):
    sound = np.zeros((rate // 2, channels))
    sound[:, -1] = tone(1, rate)[: rate // 2]
    np.testing.assert_allclose(decoded(wav_file(sound, rate))[99:7000], tone(1)[99:7000] / channels, atol=2e-3)


def test_files_that_state_no_length_or_a_wrong_one_are_read_whole():
    piped = b"RIFF\xff\xff\xff\xff" + WAV[8:40] + b"\xff\xff\xff\xff" + WAV[44:]
    assert_is_tone(decoded(piped), 0.5)
    assert_is_tone(decoded(audio_file(WAV, "mp3", options={"write_xing": "0"})), 0.5)
    assert_is_tone(decoded(audio_file(WAV, "webm", options={"live": "1"})), 0.5)
    assert len(decoded(audio_file(WAV, "mp3") * 3)) / 16000 == pytest.approx(1.5, abs=0.2)
    assert len(decoded(audio_file(WAV, "opus") + audio_file(WAV, "opus"))) / 16000 == pytest.approx(1, abs=0.1)


def test_what_is_not_sound_audio_is_a_400_that_names_its_row(whisper, tmp_path):
    model, flac, mp3 = whisper(), audio_file(WAV, "flac"), audio_file(wav_file(tone(2)), "mp3", 16000, "mono")
    ogg = audio_file(wav_file(tone(1)), "opus", 8000, "mono", {"page_duration": "400000"})
    webm, m4a = audio_file(WAV, "webm"), audio_file(WAV, "m4a", options={"movflags": "empty_moov"})
    with av.open(io.BytesIO(m4a)) as container:
        packets = [packet.pos for packet in container.demux()]
    (tmp_path / "beside.wav").write_bytes(WAV)
    for file, cause in [
        (b"", "is empty"),
        ("speech.wav", "is not base64"),
        ("http://127.0.0.1/speech.wav", "is a URL"),
        (b"\x89PNG\r\n\x1a\n" + bytes(99), "is not audio in one of the formats wav, flac, mp3, ogg"),
        (f"ffconcat version 1.0\nfile {tmp_path}/beside.wav\n".encode(), "is not audio"),
        (WAV[:30], "is not audio|has no audio track"),
        (WAV[:8044], "is cut short or damaged: it holds 0.2 s"),
        (wav_file(tone(0)), "has a length of 0 s"),
        (wav_file(tone(0.1), 10**6), "has a sample rate of 1000000 Hz"),
        (wav_file(tone(0.1), 1), "has a sample rate of 1 Hz"),
        (flac[: len(flac) * 3 // 4], "is (damaged|cut short)"),
        (flac[:-3000] + bytes(8) + flac[-2992:], "is (damaged|cut short)"),
        (mp3[: len(mp3) // 2], "is cut short"),
        (ogg[:-99], "is cut short"),
        (webm[: len(webm) // 2], "is cut short"),
        (m4a[: packets[len(packets) // 2]], "is cut short"),
        (ogg[: len(ogg) // 2] + bytes(8) + ogg[len(ogg) // 2 + 8 :], "is cut short or damaged"),
        (mp3 + np.random.default_rng(0).bytes(20000) + mp3, "is damaged"),
    ]:
        with pytest.raises(InvalidArgument, match=f'row 1 of "audio" ({cause})'):
            model.predict({"audio": [WAV, file]})
    with pytest.raises(InvalidArgument, match="not finite"):
        model(samples=np.full((1, 9), np.nan, np.float32))
    with pytest.raises(InvalidArgument, match="the request has none"):
        model()


def test_the_limit_on_length_stops_the_decoding(whisper):
    """One file states its length, and is damaged at its start. The other states none, and is damaged at its end."""
    model, long = whisper(options={"max_audio_s": 1}), wav_file(tone(3))
    flac, mp3 = audio_file(long, "flac", 16000), audio_file(long, "mp3", 16000, "mono", {"write_xing": "0"})
    files = flac[:9000] + bytes(8) + flac[9008:], mp3 + np.random.default_rng(0).bytes(20000) + mp3
    for feed in (*({"audio": file} for file in files), {"samples": [tone(2).tolist()]}):
        with pytest.raises(InvalidArgument, match=r"longer than the limit of 1 s \(max_audio_s\)"):
            model.predict(feed)
    assert model.predict({"audio": wav_file(tone(1))})["duration_s"].tolist() == [1]


def test_a_window_starts_where_the_last_finished_segment_ended(whisper):
    script = {"Ġhello": ["<|0.60|>"], "<|0.60|>": ["<|0.60|>", "Ġworld"], "Ġworld": ["<|endoftext|>"]}
    result = whisper(script).predict({"audio": wav_file(tone(1.5))}, ["text", "segments"])
    assert result["text"].tolist() == ["hello hello hello"]
    times = [(segment["start"], segment["end"]) for segment in json.loads(result["segments"][0])]
    assert times == [(0, 0.6), (0.6, 1.2), (1.2, 1.5)]


def test_a_transcript_that_fills_the_model_is_marked(whisper):
    result = whisper({"Ġhello": ["Ġhello"]})(samples=np.zeros((1, 99), np.float32))
    assert (result["text"][0].split(), result.truncated_rows) == (["hello"] * 12, (0,))


def test_a_temperature_samples(whisper):
    model = whisper(
        {"<|notimestamps|>": ["Ġhello"], "Ġworld": ["<|endoftext|>"]}, suppress_tokens=[0, *range(2, 4), *range(5, 64)]
    )
    feed = {"samples": [[0.0]] * 30}
    assert len(set(model.predict(feed)["text"])) == 1
    assert set(model.predict(feed, parameters={"temperature": 1})["text"]) == {"", "world"}


def test_the_language_is_the_requests_or_the_files_or_is_detected(whisper):
    def language(model, **parameters):
        return model.predict({"audio": WAV}, parameters=parameters)["language"][0]

    assert (language(whisper()), language(whisper(), language="FR-ca")) == ("en", "fr")
    assert language(whisper(forced_decoder_ids=[[1, 7], [2, 9]])) == language(whisper(language="<|fr|>")) == "fr"
    assert language(whisper(language="french")) == language(whisper(), language="French") == "fr"
    assert language(whisper(lang_to_id=None, task_to_id=None)) == "en"


def test_settings_that_cannot_be_followed_are_named(whisper):
    model = whisper()
    for parameters, cause in [
        ({"language": "xx"}, 'language is "xx"; expected one of the codes en, fr'),
        ({"langauge": "en"}, "langauge"),
        ({"temperature": 2}, "temperature is 2"),
        ({"prompt": "hello " * 8}, "prompt has more than 7 tokens"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            model.predict({"audio": WAV}, parameters=parameters)
    with pytest.raises(StartupError, match="num_beams is 5 in generation_config"):
        whisper(num_beams=5)
