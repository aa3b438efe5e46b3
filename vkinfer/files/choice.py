"""Chooses a model among a repository's GGUF files, by their names."""

import re

from vkinfer.files.shards import shard_names

# Without a word from the user: about four bits a weight, then ever larger files.
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")

# Vision projectors, importance matrices and the draft heads of speculative decoding are GGUF files too, and most carry
# a quantization's name.
_NOT_A_MODEL = re.compile(r"mmproj|projector|imatrix[^-.]*\.gguf$|(^|/)(mtp|eagle3|dflash)-[^/]*$", re.IGNORECASE)

_QUANTIZATION = re.compile(r"(?<![a-z0-9])([it]?q\d|bf16|fp?16|fp?32|mxfp4)[a-z0-9_]*", re.IGNORECASE)


def list_models(files: list[str]) -> list[str]:
    """The first file of each model that has all its shards among `files`. Shorter, plainer names come first."""
    candidates = {file for file in files if file.lower().endswith(".gguf") and not _NOT_A_MODEL.search(file)}
    whole = {shard_names(file)[0] for file in candidates if candidates.issuperset(shard_names(file))}
    return sorted(whole, key=lambda file: (len(file), file))


def quantization_of(file: str) -> str:
    """The word in a file's name that gives its quantization, or else the whole name."""
    match = _QUANTIZATION.search(file)
    return match[0] if match else file


def choose_model(models: list[str], quantization: str) -> str | None:
    """The model of that quantization or file name. If none is asked for: a preferred one, or the only one."""
    if quantization in models:
        return quantization
    for label in [quantization] if quantization else _PREFERRED:
        # As a whole word, so that F16 is not BF16 and Q6_K is not Q6_K_L.
        word = re.compile(rf"(?<![a-z0-9]){re.escape(label)}(?![a-z0-9_])", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    return models[0] if len(models) == 1 and not quantization else None
