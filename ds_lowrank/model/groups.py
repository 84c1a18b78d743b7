"""Assignment of parameters to optimizer groups, by name."""

from collections.abc import Mapping
from typing import Literal, get_args

Kind = Literal["factors", "matrices", "undecayed"]
MuonRole = Literal["adamw", "embedding", "muon"]
MUON_ROLES: tuple[MuonRole, ...] = get_args(MuonRole)

# ZeRO makes an fp32 copy of a whole group's gradient in the optimizer step, so small groups lower the peak.
_GROUP_COUNT = 8
_MIN_GROUP_SIZE = 1 << 22


def get_parameter_kind(name: str, decay_embeddings: bool) -> Kind:
    if name.endswith((".a", ".b")):
        return "factors"
    exempt = name.endswith(".beta") or "norm" in name or ("embed_tokens" in name and not decay_embeddings)
    return "undecayed" if exempt else "matrices"


def get_muon_role(name: str) -> MuonRole:
    """Muon trains the matrices inside the layers. AdamW trains the rest, the embedding with a separate lr."""
    if ".layers." in f".{name}" and get_parameter_kind(name, True) != "undecayed":
        return "muon"
    return "embedding" if "embed_tokens" in name else "adamw"


def group_parameter_names(sizes: Mapping[str, int], decay_embeddings: bool = True) -> list[tuple[Kind, list[str]]]:
    """Split the names in `sizes` (element counts) into groups of one kind.

    A group is no larger than the largest of `_MIN_GROUP_SIZE`, an eighth of the model, and the largest tensor.
    """
    max_size = max(_MIN_GROUP_SIZE, sum(sizes.values()) // _GROUP_COUNT, *sizes.values())
    groups: list[tuple[Kind, list[str]]] = []
    for kind in ("matrices", "factors", "undecayed"):
        remaining = 0
        names = [name for name in sizes if get_parameter_kind(name, decay_embeddings) == kind]
        for name in names:
            if sizes[name] > remaining:
                groups.append((kind, []))
                remaining = max_size
            groups[-1][1].append(name)
            remaining -= sizes[name]
    return groups
