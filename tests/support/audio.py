"""Makes audio files, and a Whisper that says what it is told to."""

import io
import json
import wave

import av
import numpy as np
import tokenizers

from tests.support.models import build, save

# Each format's container and codec.
FORMATS = {
    "wav": ("wav", "pcm_s24le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "vorbis": ("ogg", "vorbis"),
    "opus": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}
TOKENS = [
    *("Ġhello", "Ġworld", "Ġ<b>", "Ġbonjour", "<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|fr|>"),
    *("<|translate|>", "<|transcribe|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"),
    *(f"<|{step / 50:.2f}|>" for step in range(51)),
]
# The token that the model likes best after each, and then next best.
_SCRIPT = {
    "<|startoftranscript|>": ["<|en|>"],
    "<|notimestamps|>": ["Ġhello"],
    "<|transcribe|>": ["<|0.00|>"],
    "<|translate|>": ["<|0.50|>"],
    "<|0.00|>": ["Ġhello"],
    "Ġhello": ["<|endoftext|>"],
}


def tone(seconds, rate=16000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def wav_file(samples, rate=16000):
    """`samples` is [frames] or [frames, channels]."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples[0].size if len(samples) else 1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.round(samples * 32767).astype("<i2").tobytes())
    return file.getvalue()


def audio_file(wav, kind, rate=48000, layout="stereo", options=None):
    """A WAV file's sound in another format."""
    container, codec = FORMATS[kind]
    with av.open(io.BytesIO(wav)) as source, av.open(file := io.BytesIO(), "w", container, options or {}) as target:
        stream = target.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        for frame in [*source.decode(audio=0), None]:
            target.mux(stream.encode(frame))
    return file.getvalue()


def save_whisper(folder, script=None, **generation):
    """Its window is 1 s. It hears nothing: each token follows from the one before, by `script`."""
    table = np.full((len(TOKENS), len(TOKENS)), -50, np.float32)
    for token, following in (_SCRIPT | (script or {})).items():
        table[TOKENS.index(token), [*map(TOKENS.index, following)]] = -10 * np.arange(len(following))
    encoder = "(float[N, 80, 100] input_features) => (float[N, 80, 100] y) { y = Identity(input_features) }"
    save(build(encoder), folder / "encoder_model.onnx")
    decoder = f"(int64[N, T] input_ids) => (float[N, T, {len(TOKENS)}] logits) {{ logits = Gather(table, input_ids) }}"
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        save(build(decoder, table=table), folder / name)
    ids = {token: id for id, token in enumerate(TOKENS)}
    bytes_as_letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "WordLevel", "vocab": ids, "unk_token": "Ġbonjour"}
    tokenizer = json.dumps({"model": model, "pre_tokenizer": {"type": "Whitespace"}, "decoder": bytes_as_letters})
    (folder / "tokenizer.json").write_text(tokenizers.Tokenizer.from_str(tokenizer).to_str())
    special = {
        "decoder_start_token_id": ids["<|startoftranscript|>"],
        "eos_token_id": ids["<|endoftext|>"],
        "no_timestamps_token_id": ids["<|notimestamps|>"],
        "lang_to_id": {token: ids[token] for token in ("<|en|>", "<|fr|>")},
        "task_to_id": {task: ids[f"<|{task}|>"] for task in ("translate", "transcribe")},
    }
    (folder / "generation_config.json").write_text(json.dumps(special | generation))
    (folder / "preprocessor_config.json").write_text('{"chunk_length": 1}')
    (folder / "config.json").write_text('{"model_type": "whisper", "max_target_positions": 16}')
    return folder
