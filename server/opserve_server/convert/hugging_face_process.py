"""Exports one model, and records the original's answers. It runs in the exporters' environment, without opserve.

The answers' file has an array "CASE/input/NAME" or "CASE/output/NAME" for each tensor of each case.
"""

import json
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file  # type: ignore[import-not-found]

_AUTO_CLASSES = {
    "feature-extraction": "AutoModel",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
    "object-detection": "AutoModelForObjectDetection",
    "automatic-speech-recognition-with-past": "AutoModelForSpeechSeq2Seq",
    "text2text-generation-with-past": "AutoModelForSeq2SeqLM",
    "text-generation": "AutoModelForCausalLM",
}
_HEADS = ("logits", "start_logits", "end_logits", "pred_boxes")
# In lower case, since sentence-transformers' files can ask for that behind the tokenizer's back.
_TEXTS = ("hello", "the café in são paulo opens at 7:30, and nobody who goes there ever orders the same thing twice.")
_PROMPTS = (
    "translate English to German: The house by the river is small, but its garden is wonderful.",
    "summarize: The council met on Monday and voted to repair the old bridge, which has been closed since the flood.",
    "The three largest planets of the solar system are",
    "Once upon a time, in a village at the edge of a great forest, there",
)
_STEPS = 8
_TORCHVISION = ("datasets", "models.feature_extraction", "ops.misc", "transforms", "transforms.functional")

Case = tuple[dict[str, Any], dict[str, Any]]


def main(job: dict[str, Any]) -> None:
    original, out, kind = job["original"], Path(job["out"]), job["kind"]
    out.mkdir()
    if kind == "timm":
        _record(_export_timm(original, out), job["answers"])
        return
    if job["streamed"]:
        _record(_export_streamed(original, out, job["quantize"], job["precision"]), job["answers"])
        return
    model = _load(original, job["task"])
    tokenizer = None if kind == "image" else _load_tokenizer(original)
    if tokenizer is None:
        cases = _image_cases(model, original, any_size=job["task"] == "object-detection")
    elif kind == "speech":
        cases = _speech_cases(model, original)
    else:
        cases = _text_cases(model, tokenizer) if kind == "text" else _generation_cases(model, tokenizer)
    _record(cases, job["answers"])
    if kind == "decoder" and not job["builder"]:
        # The builder loads a copy of its own.
        del model
        _build_decoder(original, out, job["quantize"], job["precision"])
    else:
        if job["builder"]:
            builder = Path(__file__).with_name("builders") / f"{job['builder']}.py"
            runpy.run_path(str(builder))["build"](model, out, job["precision"])
        else:
            from optimum.exporters.onnx import onnx_export_from_model

            onnx_export_from_model(model, out, task=job["task"], no_post_process=True, do_validation=False)
        if kind == "image":
            _state_image_sizes(out / "model.onnx", job["answers"], fixed=hasattr(model.config, "image_size"))
        for graph in out.glob("*.onnx") if job["quantize"] else ():
            _quantize(graph, int(job["quantize"].removeprefix("int")))
    if tokenizer is not None:
        # This makes a tokenizer.json where there was none, with what tokenizer_config.json changes in it.
        tokenizer.save_pretrained(out)
    _convert_module_weights(Path(original), out)


def import_timm() -> Any:
    """timm imports torchvision, but only to load and prepare data, so a stand-in does for its models."""
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    names = ["torchvision", *(f"torchvision.{name}" for name in _TORCHVISION)]
    sys.modules.update(dict.fromkeys(names, stand_in))
    import timm  # type: ignore[import-not-found]

    # transformers must not take it for the real one.
    for name in names:
        del sys.modules[name]
    return timm


def _record(cases: Iterator[Case], file: str) -> None:
    with torch.no_grad():
        answers: dict[str, Any] = {
            f"{number}/{role}/{name}": np.asarray(tensor)
            for number, case in enumerate(cases)
            for role, tensors in zip(("input", "output"), case, strict=True)
            for name, tensor in tensors.items()
        }
    np.savez(file, **answers)


def _export_streamed(original: str, out: Path, quantize: str | None, precision: str) -> Iterator[Case]:
    # Last, so that the modules beside this one hide no library.
    sys.path.append(str(Path(__file__).parent))
    from moe import checkpoint, decoder  # type: ignore[import-not-found]

    model, tokenizer = checkpoint.open_model(Path(original)), _load_tokenizer(original)
    decoder.export(model, out, quantize, precision)
    tokenizer.save_pretrained(out)
    return _generation_cases(model, tokenizer)


def _export_timm(original: str, out: Path) -> Iterator[Case]:
    timm = import_timm()
    model = timm.create_model(f"local-dir:{original}", pretrained=True, exportable=True).eval()
    config, output = model.pretrained_cfg, "logits" if model.num_classes else "pooler_output"
    pixels = torch.randn(3, *config["input_size"], generator=torch.Generator().manual_seed(0))
    names = {"input_names": ["pixel_values"], "output_names": [output]}
    axes = {name: {0: "batch_size"} for name in ("pixel_values", output)}
    torch.onnx.export(model, pixels[:2], out / "model.onnx", **names, dynamic_axes=axes, dynamo=False)
    labels, descriptions = config.get("label_names") or [], config.get("label_descriptions") or {}
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        labels = map(timm.data.ImageNetInfo(subset).index_to_description, range(model.num_classes))
    if text := "".join(" ".join(str(descriptions.get(label, label)).split()) + "\n" for label in labels):
        (out / "label.txt").write_text(text, "utf-8")
    yield {"pixel_values": pixels}, {output: model(pixels)}


def _convert_module_weights(original: Path, out: Path) -> None:
    """An older sentence-transformers saved a module such as 2_Dense in a format that only torch reads."""
    for file in original.glob("[1-9]*_*/pytorch_model.bin"):
        if file.with_name("model.safetensors").exists():
            continue
        (folder := out / file.parent.name).mkdir(exist_ok=True)
        weights = torch.load(file, "cpu", weights_only=True)
        save_file({name: weight.contiguous() for name, weight in weights.items()}, folder / "model.safetensors")


def _load(folder: str, task: str) -> Any:
    options = {}
    if task == "object-detection":
        import_timm()
        # The model's own files hold its backbone's weights.
        options["use_pretrained_backbone"] = False
    model, report = getattr(transformers, _AUTO_CLASSES[task]).from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    # transformers fills these with random numbers. An encoder's pooler is not exported.
    if missing := [key for key in report["missing_keys"] if task != "feature-extraction" or "pooler" not in key]:
        sys.exit(
            f"the model's files lack {len(missing)} weights that {type(model).__name__} needs, such as {missing[0]}"
        )
    return model


def _load_tokenizer(folder: str) -> Any:
    extra = transformers.models.auto.tokenization_auto.get_tokenizer_config(folder).get("extra_special_tokens")
    # transformers 5 saves this list under a name that version 4, which optimum needs, reads as a mapping.
    renamed = {"extra_special_tokens": {}, "additional_special_tokens": extra}
    options = renamed if isinstance(extra, list) and transformers.__version__.startswith("4.") else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    if not tokenizer.is_fast:
        sys.exit(f"its {type(tokenizer).__name__} cannot be saved as a tokenizer.json")
    return tokenizer


def _outputs(result: Any) -> dict[str, Any]:
    """A model with a head may give its hidden state too, which is not exported."""
    return {name: result[name] for name in _HEADS if name in result} or {"last_hidden_state": result.last_hidden_state}


def _text_cases(model: Any, tokenizer: Any) -> Iterator[Case]:
    for text in _TEXTS:
        yield {"words": [text]}, _outputs(model(**tokenizer([text], return_tensors="pt", return_token_type_ids=False)))


def _image_cases(model: Any, folder: str, *, any_size: bool) -> Iterator[Case]:
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, use_fast=False)
    images = [Image.linear_gradient("L"), Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 50)]
    options = {"do_resize": False} if any_size else {}
    for batch in [[image] for image in images] if any_size else [images]:
        pixels = processor([image.convert("RGB") for image in batch], return_tensors="pt", **options).pixel_values
        yield {"pixel_values": pixels}, _outputs(model(pixel_values=pixels))


def _state_image_sizes(file: Path, answers: str, *, fixed: bool) -> None:
    """optimum leaves every size open, and the server merges callers only if it can make up an input that runs."""
    graph, shape = onnx.load(file, load_external_data=False), np.load(answers)["0/input/pixel_values"].shape
    for axis in (1, 2, 3) if fixed else (1,):
        graph.graph.input[0].type.tensor_type.shape.dim[axis].dim_value = shape[axis]
    onnx.save(graph, file)


def _speech_cases(model: Any, folder: str) -> Iterator[Case]:
    """The mean log-probability of a transcript depends on all three graphs."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    rising_tone = np.sin(2000 * np.linspace(0, 2, 2 * extractor.sampling_rate) ** 2).astype(np.float32) / 2
    features = extractor(rising_tone, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
    result = model.generate(
        features,
        max_length=model.config.max_target_positions,
        return_timestamps=False,
        force_unique_generate_call=True,
        return_dict_in_generate=True,
        output_scores=True,
    )
    chosen = torch.cat(result.scores).log_softmax(-1).amax(-1)
    yield {"samples": rising_tone[np.newaxis]}, {"avg_logprob": chosen.mean(0, keepdim=True)}


def _generation_cases(model: Any, tokenizer: Any) -> Iterator[Case]:
    """Each has the log-probabilities of every token at each step of a greedy search."""
    for prompt in _PROMPTS:
        ids = tokenizer([prompt], return_tensors="pt").input_ids
        source, name = {}, "input_ids"
        if model.config.is_encoder_decoder:
            source, name = {"encoder_outputs": model.get_encoder()(ids)}, "decoder_input_ids"
            ids = torch.tensor([[model.generation_config.decoder_start_token_id]])
        steps, past = [], None
        for _ in range(_STEPS):
            result = model(**source, **{name: ids}, past_key_values=past, use_cache=True)
            steps.append(result.logits[0, -1].log_softmax(-1))
            ids, past = steps[-1].argmax().reshape(1, 1), result.past_key_values
        yield {"words": [prompt]}, {"logprobs": torch.stack(steps)}


def _build_decoder(original: str, out: Path, quantize: str | None, precision: str) -> None:
    from onnxruntime_genai.models import builder

    # Beside quantised weights, the builder takes the type of everything else from the provider.
    provider = "cuda" if precision == "fp16" else "cpu"
    job = (None, original, str(out), quantize or precision, provider, str(out.with_name("cache")))
    # The server keeps a cache of full length for every layer, and reads only the last position's logits.
    wanted = ["prune_lm_head=true", "windowed_kv_cache=false", "hf_remote=false", "hf_token=false"]
    options = builder.parse_extra_options(*job, wanted)
    config = options["hf_details"]["hf_config"]
    # The builder drops a window unless each layer is said to have it, as Mistral's and Phi-3's files do not say.
    if getattr(config, "sliding_window", None) and not getattr(config, "layer_types", None):
        config.layer_types = ["sliding_attention"] * config.num_hidden_layers
    builder.create_model(*job, **options)


def _quantize(graph: Path, bits: int) -> None:
    """As the builder does for a decoder: each block of a row has its own scale, so rows do not affect each other."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(graph), bits=bits, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    # optimum keeps the weights of a graph over 2 GB in this file.
    graph.with_suffix(".onnx_data").unlink(missing_ok=True)
    quantizer.model.save_model_to_file(str(graph), use_external_data_format=True)


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv[1]))
    except Exception as fault:
        sys.exit(f"{type(fault).__name__}: {fault}")
