"""Runs in the reference environment: writes the answers of ViT, DETR and timm's ResNet for some image files."""

import json
import runpy
import sys

import numpy as np
import torch
import transformers
from transformers.image_utils import load_image

job = json.load(sys.stdin)
timm = runpy.run_path(job["exporter"])["import_timm"]()
torch.set_grad_enabled(False)
vit = transformers.pipeline("image-classification", "google/vit-base-patch16-224", device="cpu")
resnet = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
detr = transformers.AutoModelForObjectDetection.from_pretrained(
    "facebook/detr-resnet-50", use_pretrained_backbone=False
)
processor = transformers.AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", use_fast=False)


def classify_with_timm(image):
    """timm's own transform needs torchvision, so these are its steps, with timm's settings."""
    config = timm.data.resolve_model_data_config(resnet)
    side = config["input_size"][1]
    size = [int(side / config["crop_pct"]) * length // min(image.size) for length in image.size]
    left, top = (round((length - side) / 2) for length in size)
    image = image.resize(size, timm.data.transforms.str_to_pil_interp(config["interpolation"]))
    pixels = (np.asarray(image)[top : top + side, left : left + side] / 255 - config["mean"]) / config["std"]
    scores, ids = resnet(torch.tensor(pixels).float().permute(2, 0, 1)[None])[0].softmax(0).topk(5)
    names = map(timm.data.ImageNetInfo().index_to_description, ids.tolist())
    return [{"label": name, "score": score} for name, score in zip(names, scores.tolist(), strict=True)]


def detect(image):
    outputs = detr(**processor(image, return_tensors="pt"))
    [found] = processor.post_process_object_detection(outputs, job["threshold"], [image.size[::-1]])
    rows = zip(*(found[key].tolist() for key in ("scores", "labels", "boxes")), strict=True)
    return [{"score": score, "label": detr.config.id2label[id], "box": box} for score, id, box in sorted(rows)[::-1]]


images = [*map(load_image, job["images"])]
answers = {"vit": vit(images, top_k=5), "resnet18": [*map(classify_with_timm, images)], "detr": [*map(detect, images)]}
json.dump(answers, sys.stdout)
