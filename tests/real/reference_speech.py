"""Runs in the reference environment: writes transformers' transcripts. Given a folder, it saves a tiny Whisper."""

import json
import sys

import numpy as np
import transformers

PUBLISHED = "openai/whisper-tiny"

job = json.load(sys.stdin)
processor = transformers.WhisperProcessor.from_pretrained(PUBLISHED)
if folder := job["folder"]:
    transformers.set_seed(0)
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.WhisperConfig.from_pretrained(PUBLISHED, **sizes, d_model=16, max_target_positions=24)
    config.init_std, config.tie_word_embeddings = 0.7, False
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(PUBLISHED, max_length=24)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
else:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(PUBLISHED)

answers = []
for file, parameters in job["cases"]:
    samples = np.load(file)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
    features = processor(samples, sampling_rate=16000, return_tensors="pt", **whole).input_features
    result = model.generate(
        features,
        language=parameters.get("language"),
        task=parameters.get("task"),
        prompt_ids=processor.get_prompt_ids(parameters["prompt"], "pt") if "prompt" in parameters else None,
        return_timestamps=bool(whole) or parameters.get("timestamps", False),
        return_segments=True,
    )
    text = processor.decode(result["sequences"][0], skip_special_tokens=True).strip()
    answers.append({"text": text, "times": [[float(at["start"]), float(at["end"])] for at in result["segments"][0]]})
json.dump(answers, sys.stdout)
