"""Opens a checkpoint as transformers' own model, but reads each matrix from its file only while it is in use."""

import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from safetensors import safe_open  # type: ignore[import-not-found]

Reader: TypeAlias = Callable[[], Any]


def open_model(folder: Path) -> Any:
    """At fp32. It checks the name and the shape of every weight first."""
    files = _Checkpoint(folder)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        # Only the eager implementation asks for one expert at a time.
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager", trust_remote_code=False
        )
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for path, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            key = f"{path}.{name}"
            # ERNIE's files keep the routing bias beside the router, and transformers moves it inside.
            aliases = [key, key.replace(".gate.moe_statics.", ".moe_statics.")]
            if key == "lm_head.weight" and config.tie_word_embeddings:
                aliases.append("model.embed_tokens.weight")
            delattr(module, name)
            if weight.ndim == 3:
                setattr(module, name, _Experts(files, key, weight.shape))
            elif weight.ndim == 2:
                _read_on_use(module, name, files.reader(aliases, weight.shape))
            else:
                setattr(module, name, torch.nn.Parameter(files.reader(aliases, weight.shape)(), requires_grad=False))
    return model.eval()


def _read_on_use(module: Any, name: str, read: Reader) -> None:
    module.__class__ = type(type(module).__name__, (type(module),), {name: property(lambda _: read())})


class _Checkpoint:
    def __init__(self, folder: Path) -> None:
        whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if not whole.exists() and not index.exists():
            sys.exit(
                f"it has no {whole.name} or {index.name}, and this architecture is read from no other format; "
                "load it with transformers, and save it again"
            )
        names = {whole.name} if whole.exists() else set(json.loads(index.read_text())["weight_map"].values())
        self.weights: dict[str, tuple[Path, list[int]]] = {}
        for file in (folder / name for name in names):
            with safe_open(file, "pt") as stored:
                self.weights |= {key: (file, stored.get_slice(key).get_shape()) for key in stored.offset_keys()}

    def reader(self, aliases: Sequence[str], shape: Sequence[int]) -> Callable[..., Any]:
        """For the first of these names that the files have. It may be given an index into the weight."""
        key = next((key for key in aliases if key in self.weights), None)
        if key is None or self.weights[key][1] != list(shape):
            fault = f"has shape {self.weights[key][1]}" if key else "is not in the model's files"
            sys.exit(
                f"the weight {key or aliases[0]} {fault}; expected one of shape {list(shape)}, as transformers saves "
                "it. ERNIE's repositories have that form under names that end in -PT, not -Paddle"
            )
        return functools.partial(_read, self.weights[key][0], key)


def _read(file: Path, key: str, index: Any = ...) -> Any:
    # A file that stayed open would keep every page that had been read from it.
    with safe_open(file, "pt") as stored:
        return stored.get_slice(key)[index].float()


class _Experts:
    """Stands for transformers' stack of one matrix for each expert. The files have the stack, or its parts."""

    def __init__(self, files: _Checkpoint, key: str, shape: Sequence[int]) -> None:
        count, rows, columns = self.shape = shape
        path, _, name = key.rpartition(".")
        self._readers: list[list[Reader]]
        if key in files.weights:
            self._readers = [[functools.partial(files.reader([key], shape), number)] for number in range(count)]
        else:
            parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            self._readers = [
                [files.reader([f"{path}.{number}.{part}.weight"], (rows // len(parts), columns)) for part in parts]
                for number in range(count)
            ]

    def __getitem__(self, number: int) -> Any:
        return torch.cat([read() for read in self._readers[number]])
