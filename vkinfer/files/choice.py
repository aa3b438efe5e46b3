"""Chooses a model among a repository's GGUF files, by their names."""

import re
from collections.abc import Collection

from vkinfer.files.shards import shard_names, without_shard_numbers

# Without a word from the user: about four bits a weight, then ever larger files.
PREFERRED = (
    *("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q4_K_XL", "Q4_K_L", "Q4_K", "MXFP4_MOE", "IQ4_XS", "IQ4_NL", "Q4_1"),
    *("Q5_K_M", "Q5_K_S", "Q5_K_XL", "Q5_K_L", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q6_K_XL", "Q6_K_L", "Q8_0", "Q8_K_XL"),
    *("F16", "FP16", "BF16", "F32", "FP32"),
)

# Vision projectors, importance matrices and the draft heads of speculative decoding are GGUF files too, and most carry
# a quantization's name.
_NOT_A_MODEL = re.compile(r"mmproj|projector|imatrix[^-.]*\.gguf$|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$", re.I)

# A whole model may have one of these words in its name too, such as one that includes its own draft head.
_COMPANION = re.compile(r"(?<![a-z0-9])(mtp|eagle\d?|dflash\d?|dspark|draft(er)?|lora|adapter|vocab)(?![a-z0-9])", re.I)

_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:ud-)?((?:[it]?q\d|bf16|fp?16|fp?32|mxfp4)[a-z0-9_]*)", re.I)


def head_beside(model: str, files: Collection[str]) -> str | None:
    """Among these files, the model's prediction head: `mtp-` and the model's name, in the usual quantization or any."""

    def stem(file: str) -> str:
        return _QUANTIZATION.split(file.rpartition("/")[2].lower().removesuffix(".gguf"))[0].rstrip("-._")

    def rank(file: str) -> tuple[int, str]:
        return (*PREFERRED, type := quantization_of(file).upper()).index(type), file

    heads = (file for file in files if file.lower().endswith(".gguf") and stem(file) == f"mtp-{stem(model)}")
    return min(heads, key=rank, default=None)


def list_models(files: Collection[str]) -> list[str]:
    """The first file of each model that has all its shards among `files`. Shorter, plainer names come first."""
    candidates = {file for file in files if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file)}
    whole = {shard_names(file)[0] for file in candidates if candidates.issuperset(shard_names(file))}
    return sorted(whole, key=lambda file: (len(file), file))


def quantization_of(file: str) -> str:
    """The last word in a file's path that gives a quantization, or else the whole path."""
    return str([file, *_QUANTIZATION.findall(file)][-1])


def may_be_a_companion(file: str) -> bool:
    """Whether the name suggests a draft or an adapter. Such a file counts as a model only where all are like it."""
    return bool(_COMPANION.search(file))


def matching_models(models: list[str], quantization: str) -> list[str]:
    """The models of that quantization, or else of the usual one. More than one means that the request is ambiguous.

    `quantization` may also be the name of a model's file, or any other word in that name.
    """
    if quantization.lower().endswith(".gguf"):
        return _named(models, shard_names(quantization)[0])
    models = [file for file in models if not may_be_a_companion(file)] or models
    for label in [quantization] if quantization else PREFERRED:
        if found := [file for file in models if quantization_of(file).lower() == label.lower()]:
            return _distinct(found)
    # As a whole word, so that F16 is not BF16 and Q6_K is not Q6_K_L.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quantization)}(?![a-z0-9_])", re.I)
    found = _distinct([file for file in models if not quantization or word.search(file)])
    return found if quantization or len({quantization_of(file) for file in found}) == 1 else []


def _named(models: list[str], name: str) -> list[str]:
    if name in models:
        return [name]
    whole = [file for file in models if file.lower() == name.lower()]
    return whole or [file for file in models if file.lower().endswith(f"/{name.lower()}")]


def _distinct(files: list[str]) -> list[str]:
    """Keeps the first file of each model, which may be there whole, in shards, and as Unsloth's `UD-` mix too."""
    firsts: dict[str, str] = {}
    for file in files:
        parts = without_shard_numbers(file).lower().split("/")  # a folder may be named after the quantization
        model = "/".join(_QUANTIZATION.sub(r"\1", part) for part in parts if not _QUANTIZATION.fullmatch(part))
        firsts.setdefault(model, file)
    return list(firsts.values())
