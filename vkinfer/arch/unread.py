"""Refuses a model file whose keys or tensors ask for maths that its architecture didn't implement.

Exporters add features to a family without renaming it, and a model that runs without them writes plausible nonsense.
So whatever concerns the model and was never read is refused, unless it is known to change nothing.
"""

import re

import numpy as np
from gguf import TENSOR_NAMES

from vkinfer.arch.source import Source, not_implemented, setting
from vkinfer.files.gguf import GgufFile, Tensor
from vkinfer.files.metadata import Value
from vkinfer.ops.formats import FORMATS


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.DOTALL)


_HARMLESS_KEYS = _any_of(
    # Sizes and layouts, which the tensors show as well.
    r"vocab_size|(expert_(shared_)?)?feed_forward_length|expert_(used_|shared_)?count",
    r"leading_dense_block_count|moe_every_n_layers|interleave_moe_layer_step",
    r"full_attention_interval|attention\.recurrent_layers",
    # The epsilon of a kind of norm that the family doesn't have.
    r"attention\.layer_norm_(rms_)?epsilon",
    # How multimodal RoPE shares a head between axes. Text has the same position on all of them.
    r"rope\.(dimension_sections|section_order|mrope_section|mrope_interleaved)|mrope_sections",
    # Encoders of pictures and sound, and heads for other tasks than the next token.
    r"(vision|audio|mm|classifier|decision)\..*|.*_token_ids?|n_deepstack_layers|deepstack_mapping|nextn[._].*",
    r"embedding_length_out",
    # Descriptions.
    r"rope\.scaling\.finetuned|name|description|comment|notes?|author|license|url",
)

_NEUTRAL_VALUES: dict[str, tuple[float | str, ...]] = {
    "attention.causal": (True,),
    "attention.output_scale": (0, 1),
    "attention.rope_pattern": (1,),
    "attention.value_scale": (0, 1),
    "logit_scale": (0, 1),
    "num_loops": (0, 1),
    "pooling_type": (-1, 0),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
_OFF = (0, "", "none")
"""The values that turn any other key's feature off. False counts as 0."""

_DESCRIPTIVE_NAMESPACES = _any_of(r"(general|tokenizer|quantize|imatrix|split|training|clip)\..*")
_TRANSFORM = re.compile(r"(?<![a-z])(hadamard|rotations?|rotated|permutations?|permuted|transforms?|xielu)(?![a-z])")
"""Words with which an exporter says, in a namespace of its own, that weights aren't stored as they are used."""

_HARMLESS_TENSORS = _any_of(
    r"(v|a|mm|resampler|cls|mtp|nextn)\..*|blk\.\d+\.nextn\..*",  # encoders, and heads for other tasks
    r".*\.(input|k|v)_scale",  # calibration for engines that round activations to 8 bits or fewer
    r".*(attn_rot_embd|inv_freq)(\.weight)?",  # RoPE's frequencies, which follow from the keys
)
_GGUF_LAYERS = {name.partition(".")[0] for name in TENSOR_NAMES.values()}


def refuse_unread(file: GgufFile, source: Source) -> None:
    """Refuses a file with unread keys or tensors that matter.

    Call it once the architecture has read all that it uses.
    """
    values = dict(file.metadata.items())
    keys = [key for key in values if key not in source.read_keys and _key_matters(key, values, file, source)]
    unread = (tensor for name, tensor in file.tensors.items() if name not in source.read_tensors)
    tensors = [f"the tensor {tensor.name[:100]!r}" for tensor in unread if _tensor_matters(tensor, source)]
    if keys or tensors:
        raise not_implemented([setting(key, values[key]) for key in keys] + tensors)


def _key_matters(full: str, values: dict[str, Value], file: GgufFile, source: Source) -> bool:
    namespace, _, key = full.partition(".")
    value = values[full]
    if namespace == source.architecture:
        has_mixture = f"{namespace}.expert_used_count" in source.read_keys
        if _HARMLESS_KEYS.fullmatch(key) or (key.startswith("expert") and not has_mixture):
            return False
        if key.endswith("_swa") and np.array_equal(value, values.get(full.removesuffix("_swa"), 0)):
            return False  # layers with a window are like the others
        return not _all_in(value, _NEUTRAL_VALUES.get(key, _OFF))
    # Anyone may add a namespace, and most only say who made the file. So these need a sign that they mean more.
    if _DESCRIPTIVE_NAMESPACES.fullmatch(full):
        return False
    lists_tensors = isinstance(value, list) and any(name in file.tensors for name in value)
    return lists_tensors or (bool(_TRANSFORM.search(full.lower())) and not _all_in(value, _OFF))


def _all_in(value: Value, allowed: tuple[float | str, ...]) -> bool:
    each = value.tolist() if isinstance(value, np.ndarray) else value if isinstance(value, list) else [value]
    return all(one in allowed for one in each)


def _tensor_matters(tensor: Tensor, source: Source) -> bool:
    name = tensor.name
    if _HARMLESS_TENSORS.fullmatch(name):
        return False
    neutral = {"bias": 0, "scale": 1}.get(name.rpartition(".")[2])
    if neutral is not None and tensor.type.name in FORMATS and (tensor.floats() == neutral).all():
        return False
    if name.startswith("blk."):  # blocks past the last layer predict further tokens
        return ".".join(name.split(".")[:2]) in source.blocks
    belongs_to_the_model = name.partition(".")[0] in _GGUF_LAYERS or name.startswith(("token_embd", "output"))
    return belongs_to_the_model or bool(_TRANSFORM.search(name.lower()))
