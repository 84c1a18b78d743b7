"""Everything that converts the records of earlier releases to the current format."""

from collections.abc import Mapping
from typing import Any

from ds_lowrank.settings.config_tree import USER_FILE, Origin, OriginKind, StoredValue

# The values that release 0.2.0 used for the settings that its records lack.
VERSION_1_SETTINGS = {"whole_files": False, "reading_version": 1}


def migrate_run_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record`, the content of a run.json of any version, in the current format. It may be modified."""
    if "changes" not in record:  # version 1
        record["settings"] = VERSION_1_SETTINGS | record["settings"]
        if record.get("recompute") != "lowrank":
            record["settings"]["tile_tokens"] = None  # its former default would now be reported as having no effect
        if record.get("precision") in ("bf16", "bf16-lean"):
            entry = StoredValue(value="bf16", origin=str(Origin.from_reason("as the run began")))
            record["ds_config"].setdefault("data_types.grad_accum_dtype", entry)
    record = {"working_folder": ".", "written_ds_config": None, "started_from": None, "has_saved": True, **record}
    return {"changes": [], **record}


def infer_user_values(effective: Mapping[str, StoredValue], unedited: Mapping[str, Any]) -> dict[str, Any]:
    """Reconstruct the user's ds_config, by dotted key, for a run of version 1, which stored only the `effective` one.

    Where a flag or a rule overrode the file, the file's value is lost, and is taken from `unedited`.
    """
    values = {}
    for key, entry in effective.items():
        origin = Origin.from_string(entry["origin"])
        if origin == USER_FILE:
            values[key] = entry["value"]
        elif key in unedited and not origin.replaced_auto and origin.kind is not OriginKind.DEFAULT:
            values[key] = unedited[key]
    return values
