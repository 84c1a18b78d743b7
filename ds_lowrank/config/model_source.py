"""Reads the model that `--model` names: a preset, a file, a directory or a hub repository."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from ds_lowrank.errors import UserError, format_error
from ds_lowrank.model import LowRankConfig
from ds_lowrank.model.presets import PRESETS, get_preset_fields
from ds_lowrank.storage import read_settings_file

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILES = ["model*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form OWNER/NAME, and is neither an existing path nor the name of a JSON file."""
    return bool(_HUB_NAME.fullmatch(name)) and not name.lower().endswith(".json") and not Path(name).exists()


def find_config_file(name: str) -> Path:
    """Return the config file of `name`: a file, a directory or a hub name. Only that file is downloaded."""
    path = Path(name).expanduser()
    if not is_hub_name(name):
        return path / "config.json" if path.is_dir() else path
    try:
        return Path(cached_file(name, "config.json"))
    except (OSError, ValueError) as error:
        raise UserError(f"{name} is not a local path, and the hub download failed: {format_error(error)}") from None


def download_model(name: str) -> Path:
    """Download the config, tokenizer and safetensors weights of the hub model `name`, and return their directory."""
    try:
        return Path(snapshot_download(name, allow_patterns=_HUB_FILES, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        raise UserError(f"There is no directory {name}, and the hub download failed: {format_error(error)}") from None


def read_model_fields(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the preset's fields for the model `name`, if it has a preset, and the fields that its file overrides."""
    path = Path(name).expanduser()
    if name.lower() in PRESETS or not (path.suffix or len(path.parts) > 1 or (path / "config.json").is_file()):
        return get_preset_fields(name), {}
    file_fields = read_settings_file(find_config_file(name))
    preset = get_preset_fields(str(file_fields.pop("preset"))) if "preset" in file_fields else {}
    return preset, LowRankConfig.convert_fields(file_fields)
