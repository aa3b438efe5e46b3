"""Reads the `prism.hadamard.*` keys, which say that some matrices are stored in a rotated basis.

A rotation spreads a row's few large weights over a whole block, so that two bits are enough for each. Since it is
orthogonal, rotating a layer's input in the same way gives the layer's true result: https://arxiv.org/abs/2404.00456.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata

_PREFIX = "prism.hadamard."
_FIXED = {"transform": "normalized-sylvester-walsh-hadamard", "axis": "input-last-dimension"}
_LISTS = "weight_names", "inverse_weight_names", "sign_widths", "sign_values"
_OTHERS = "version", "block_size", "sign_mode", "tied_output", "gdn_v_grouped"

_LINEAR_LAYER = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|qkv_gate|output)|ssm_out"
    r"|ffn_(gate|up|gate_up|down)(_exps|_shexp)?))\.weight"
)


@dataclass(frozen=True)
class Hadamard:
    """Each row of a matrix is stored as H(signs * row), where H is the orthonormal Hadamard matrix of each block."""

    block: int
    signs: bytes
    """1 or -1 for each column, as int8."""
    regrouped_heads: tuple[int, int] = (1, 1)
    """A delta net's key heads, and the value heads of each, if the columns have each key head's values together.

    The layer's input has them taking turns.
    """


def rotation_keys(metadata: Metadata) -> set[str]:
    """The keys that `read_rotations` accounts for."""
    return {_PREFIX + key for key in (*_FIXED, *_LISTS, *_OTHERS)} if _PREFIX + "weight_names" in metadata else set()


def read_rotations(metadata: Metadata, widths: Mapping[str, int]) -> dict[str, Hadamard]:
    """The rotation of each tensor that has one, given the length of every tensor's rows."""
    if not rotation_keys(metadata):
        return {}
    _require(metadata.integer(_PREFIX + "version") in (1, 2), "version", "is neither 1 nor 2")
    for key, value in _FIXED.items():
        _require(metadata.string(_PREFIX + key) == value, key, f"is not {value!r}")
    # A block is transformed in a workgroup's shared memory.
    block = metadata.integer(_PREFIX + "block_size")
    _require(block in [2**power for power in range(1, 13)], "block_size", "is no power of 2 from 2 to 4,096")

    layers, tables = metadata.strings(_PREFIX + "weight_names"), metadata.strings(_PREFIX + "inverse_weight_names", [])
    for name in layers:
        _require(bool(_LINEAR_LAYER.fullmatch(name)), "weight_names", f"has {name[:100]!r}")
    _require(set(tables) <= {"token_embd.weight"}, "inverse_weight_names", "has more than the token embeddings")
    signs, rotations = _signs(metadata), {}
    for name in layers + tables:
        width = widths.get(name, 0)
        _require(width > 0, "weight_names", f"has {name!r}, which the file lacks")
        _require(width % block == 0, "block_size", f"doesn't divide the rows of {name!r}")
        _require(signs is None or width in signs, "sign_widths", f"lacks {width}, the width of {name!r}")
        heads = _regrouped_heads(metadata, width) if name.endswith(".ssm_out.weight") else (1, 1)
        rotations[name] = Hadamard(block, b"\x01" * width if signs is None else signs[width], heads)
    return rotations


def _signs(metadata: Metadata) -> dict[int, bytes] | None:
    """The signs that all matrices of each width share, or None if none is flipped."""
    mode = metadata.string(_PREFIX + "sign_mode")
    _require(mode in ("identity", "explicit"), "sign_mode", "is neither 'identity' nor 'explicit'")
    if mode == "identity":
        return None
    widths, values = metadata.array(_PREFIX + "sign_widths"), metadata.array(_PREFIX + "sign_values")
    fits = widths.dtype.kind in "iu" and bool((widths > 0).all()) and sum(widths.tolist()) == len(values)
    _require(fits, "sign_widths", "doesn't add up to the number of signs")
    _require(bool(np.isin(values, (-1, 1)).all()), "sign_values", "holds other values than 1 and -1")
    each = np.split(values.astype(np.int8), np.cumsum(widths.tolist())[:-1]) if len(widths) else []
    return {len(signs): signs.tobytes() for signs in each}


def _regrouped_heads(metadata: Metadata, width: int) -> tuple[int, int]:
    """Converters reorder a delta net's heads, but cannot reorder columns that a rotation has mixed."""
    if not metadata.flag(_PREFIX + "gdn_v_grouped", False):
        return 1, 1
    architecture = metadata.string("general.architecture")
    key_heads, heads = (metadata.integer(f"{architecture}.ssm.{key}") for key in ("group_count", "time_step_rank"))
    _require(0 < key_heads <= heads and width % heads == heads % key_heads == 0, "gdn_v_grouped", "fits no heads")
    return key_heads, heads // key_heads


def _require(condition: bool, key: str, otherwise: str) -> None:
    if not condition:
        raise VkinferError(
            f"This model can't be run: its weights are rotated, and {_PREFIX + key!r} {otherwise}. "
            "Use another file of the model, or the program that this one was made for."
        )
