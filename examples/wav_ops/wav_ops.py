"""Once this is installed, a model from "waveform" to "enhanced" takes and gives WAV files, with no configuration."""

import base64
import io
import wave

import numpy as np

from opserve_server.ops import DefaultStep, InvalidArgument, Op, Signature, TensorSpec, Unbatch

# Channels, bytes in a sample, and samples in a second.
FORMAT = (1, 2, 16000)


class WavReader(Op):
    @classmethod
    def default_step(cls, model):
        return DefaultStep("preprocess") if "waveform" in model.inputs else None

    def signature(self, incoming):
        files = TensorSpec("wav", "string", (-1,), base64=True)
        return Signature([files], [TensorSpec("waveform", "float32", (-1, -1))])

    def run(self, inputs, ctx):
        rows = [decode(text) for text in inputs["wav"]]
        if len({len(row) for row in rows}) > 1:
            raise Unbatch("the files differ in length")
        if not rows:
            raise InvalidArgument('"wav" has no rows; send one or more files')
        return {"waveform": np.stack(rows)}


class WavWriter(Op):
    row_wise = skippable = True

    @classmethod
    def default_step(cls, model):
        return DefaultStep("postprocess") if "enhanced" in model.outputs else None

    def signature(self, incoming):
        files = TensorSpec("enhanced_wav", "string", (-1,), base64=True)
        return Signature([TensorSpec("enhanced", "float32", (-1, -1))], [files])

    def run(self, inputs, ctx):
        return {"enhanced_wav": np.array([encode(row) for row in inputs["enhanced"]], object)}


def decode(text):
    try:
        with wave.open(io.BytesIO(base64.b64decode(text, validate=True))) as file:
            if file.getparams()[:3] != FORMAT:
                raise InvalidArgument('"wav" must hold 16-bit mono sound at 16 kHz; convert it first')
            # With the count, a file that was cut short is an error.
            count = file.getnframes()
            return np.frombuffer(file.readframes(count), np.int16, count) / np.float32(32768)
    except (ValueError, EOFError, wave.Error) as fault:
        raise InvalidArgument(f'"wav" is not a WAV file in base64: {fault}') from None


def encode(samples):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((*FORMAT, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32768).clip(-32768, 32767).astype(np.int16).tobytes())
    return base64.b64encode(buffer.getvalue()).decode()
