"""What a model's sentence-transformers files say about cutting and pooling its texts."""

from dataclasses import dataclass
from pathlib import Path

from opserve_server.text.settings_files import read_settings

# Older files have a switch for each mode. Several modes are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Recipe:
    modes: tuple[str, ...] = ("mean",)
    normalize: bool = True
    # Modules, such as Dense, whose weights are not in the ONNX file.
    foreign_modules: tuple[str, ...] = ()
    max_length: int | None = None
    lowercase: bool = False


def read_recipe(folder: Path) -> Recipe:
    encoder = read_settings(folder / "sentence_bert_config.json", {})
    modules = {
        module["type"].rpartition(".")[2]: module.get("path", "")
        for module in read_settings(folder / "modules.json", [])
    }
    pooling = read_settings(folder / modules.get("Pooling", "1_Pooling") / "config.json", {})
    modes = pooling.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if pooling.get(key)]
    return Recipe(
        modes=(modes,) if isinstance(modes, str) else tuple(modes) or Recipe.modes,
        normalize="Normalize" in modules or not modules,
        foreign_modules=tuple(modules.keys() - {"Transformer", "Pooling", "Normalize"}),
        max_length=encoder.get("max_seq_length"),
        lowercase=bool(encoder.get("do_lower_case")),
    )
