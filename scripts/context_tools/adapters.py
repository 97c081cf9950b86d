"""Reads an adapter with its base, by the same rules as run/checkpoint/adapter.c."""

import math
import re
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from .faults import InputError
from .weights import (
    EMBEDDING,
    HEAD,
    Tensor,
    check_sum,
    holds_model,
    model_hash,
    read_json,
    read_model,
    read_tensors,
)

CONFIG, WEIGHTS, TRAINED = "adapter_config.json", "adapter_model.safetensors", "trained.json"
PREFIX = "base_model.model."
OTHER_MATHS = (
    "rank_pattern|alpha_pattern|bias|lora_bias|trainable_token_indices|layer_replication|"
    "target_parameters|alora_invocation_tokens|fan_in_fan_out|use_(?!rslora$).*|.*_config"
)
ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": [None, "CAUSAL_LM"],
    "init_lora_weights": [True, False, "gaussian"],
}


class Update(NamedTuple):
    """A matrix gains scale * B A."""

    a: Tensor
    b: Tensor
    scale: float


class Model(NamedTuple):
    base: Path  # the folder of its weights
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    updates: dict[str, Update]


def read_settings(folder: Path) -> dict[str, Any]:
    settings = {"peft_type": None, "r": 8, "lora_alpha": 8} | read_json(folder / CONFIG)
    for key, value in settings.items():
        allowed = [None, False, {}, [], "none"] if re.fullmatch(OTHER_MATHS, key) else [value]
        is_size = isinstance(value, int | float) and 0 < value < math.inf
        if value not in ALLOWED.get(key, allowed) or (key in ("r", "lora_alpha") and not is_size):
            raise InputError(
                f"{key} is {value!r:.60} in {folder / CONFIG}, but only plain LoRA works"
            )
    return settings


def find_base(folder: Path, given: Path | None) -> Path:
    name = str(read_settings(folder).get("base_model_name_or_path") or "")
    base = given or (folder if holds_model(folder) else Path(name))
    if holds_model(base) and (given or base == folder or name):
        return base
    if given:
        raise InputError(f"--base {given} has no config.json and weights; give the model's folder")
    advice = "give --base with its folder"
    if re.fullmatch(r"[^./][^/]*(/[^/]+)?", name) and not base.exists():
        fetch = f"hf download {shlex.quote(name)} --local-dir FOLDER"
        advice = f"for a model of the hub, run: {fetch}, and then give --base FOLDER"
    raise InputError(f"the adapter in {folder} is for {name!r}, which is no model here; {advice}")


def trained_config(folder: Path, base: Model) -> dict[str, Any]:
    """An adapter of ours knows its base, and the config that it was trained with."""
    check_sum(folder / TRAINED)
    if not (folder / TRAINED).exists():
        return base.config
    record = read_json(folder / TRAINED)
    if not isinstance(record.get("config"), dict):
        raise InputError(f"{folder / TRAINED} has no config, so it is damaged; use an intact copy")
    if record.get("base_hash") != model_hash(base.tensors):
        raise InputError(
            f"the adapter in {folder} was trained on another model than the one in {base.base}; "
            "give --base with the folder of its own"
        )
    return dict(record["config"])


def take_updates(
    own: dict[str, Tensor], base: Model, settings: dict[str, Any]
) -> dict[str, Update]:
    """Removes from `own` each pair of A and B that suits a matrix of the base's layers."""
    rank, updates = settings["r"], {}
    scale = settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    for name, tensor in base.tensors.items():
        halves = [name.replace(".weight", f".lora_{half}.weight") for half in "AB"]
        shapes = [own[half].shape for half in halves if half in own]
        is_adaptable = ".layers." in name and len(tensor.shape) == 2
        if is_adaptable and shapes == [(rank, tensor.shape[1]), (tensor.shape[0], rank)]:
            updates[name] = Update(own.pop(halves[0]), own.pop(halves[1]), scale)
    return updates


def take_whole_tensors(own: dict[str, Tensor], base: Model, vocab: Any) -> dict[str, Tensor]:
    """Removes from `own` any norm, embedding or head, which replace the base's."""
    shapes = {name: x.shape for name, x in base.tensors.items() if name.endswith("norm.weight")}
    shapes[EMBEDDING] = shapes[HEAD] = (vocab, base.tensors[EMBEDDING].shape[1])
    return {name: own.pop(name) for name in [*own] if own[name].shape == shapes.get(name)}


def read_adapted(folder: Path, given_base: Path | None) -> Model:
    settings, place = read_settings(folder), find_base(folder, given_base)
    base = Model(place, *read_model(place), {})
    config, stored = trained_config(folder, base), read_tensors(folder / WEIGHTS)
    own = {name.removeprefix(PREFIX): x for name, x in stored.items() if name.startswith(PREFIX)}
    updates = take_updates(own, base, settings)
    whole = take_whole_tensors(own, base, config.get("vocab_size"))
    strays = [*own, *(name for name in stored if not name.startswith(PREFIX))]
    if strays or not updates:
        fault = f"its tensor {strays[0]} has no place there" if strays else "it adapts no matrix"
        raise InputError(f"the adapter in {folder} does not suit the model in {place}: {fault}")

    if HEAD not in base.tensors and {EMBEDDING, HEAD} & whole.keys():
        if not {EMBEDDING, HEAD} <= whole.keys():
            raise InputError(
                f"{folder} replaces only one of the embedding and the head, which are tied; "
                "merge_and_unload of PEFT makes a model of it"
            )
        if settings.get("ensure_weight_tying"):
            del whole[HEAD]
        else:  # PEFT unties them
            config["tie_word_embeddings"] = False
    return Model(place, config, base.tensors | whole, updates)
