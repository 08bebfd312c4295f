"""Runs in the reference environment: saves each processor of a job in a folder, with the pixels that it gives."""

import json
import sys
from pathlib import Path

import numpy as np
import transformers
from PIL import Image, ImageOps

job = json.load(sys.stdin)
images = [ImageOps.exif_transpose(Image.open(file)) for file in job["images"]]
for folder in map(Path, job["folders"]):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    results = (processor(image, do_convert_rgb=True, return_tensors="np") for image in images)
    np.savez(folder / "expected.npz", *(result.pixel_values for result in results))
    processor.save_pretrained(folder / "saved")

# A processor of text and images writes processor_config.json, and no preprocessor_config.json.
tokenizer = transformers.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[])
transformers.CLIPProcessor(processor, tokenizer).save_pretrained(folder / "nested")
