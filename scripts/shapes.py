"""The dimensions of real models, and the metadata and tensors that a GGUF of each has."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Tensors = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head: int
    ffn: int
    vocab: int
    rope_base: float
    tied: bool = False
    experts: tuple[int, int, int] | None = None
    """How many there are, how many a token uses, and their feed-forward width."""
    shared: int = 0
    """The feed-forward width of the expert that every token uses."""
    dense_layers: int = 0
    """How many layers come before the first that has experts."""
    window: int = 0
    global_heads: tuple[int, int] = (0, 0)
    """Gemma 4's KV heads and head size on every sixth layer."""
    delta: tuple[int, int, int] = (0, 0, 0)
    """Qwen3.5's key heads, value heads and their size."""
    latent: tuple[int, int, int] | None = None
    """Latent attention's ranks of the queries and of the cache, and how many elements of a head RoPE turns."""
    mamba: tuple[int, int, int, int] | None = None
    """Mamba-2's heads, their size, the size of a state, and the groups."""
    pattern: str = ""
    """Nemotron's layers: M for Mamba-2, E for experts and * for attention."""
    prediction_head: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


_E4B = {"embedding_length_per_layer_input": 256, "attention.shared_kv_layers": 18}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
_GEMMA4 = Shape("gemma4", 42, 2560, 8, 2, 256, 10240, 262144, 1e6, tied=True, window=512, global_heads=(2, 512))
_QWEN35 = Shape("qwen35", 32, 4096, 16, 4, 256, 12288, 248320, 1e7, delta=(16, 32, 128))
_QWEN3_MOE = Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, 1e6, experts=(128, 8, 768))


def _sigmoid_routing(scale: float) -> dict[str, Any]:
    groups = {"expert_group_count": 1, "expert_group_used_count": 1, "expert_shared_count": 1}
    return groups | {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": scale}


# Qwen4-35B-A3B's own config.json was not at hand. These are the defaults of transformers' `qwen4_moe`, except for:
# the experts, whose default number would make it a 64B model (Qwen3.5-35B-A3B's are taken); RoPE (the same); the layer
# of the n-gram table (Qwen3.8-Flash-Next's); and the table's height, which decides no speed and is kept small.
_NGRAM_ROWS = 262_147
_QWEN4_KEYS = {
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 320,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 256,
    "attention.indexer.top_k": 2048,
    "embedding_length_per_layer_input": 128,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 2,
    "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
    "ple.head_offsets": np.arange(16, dtype=np.uint64) * _NGRAM_ROWS,
    "ple.head_vocab_sizes": _NGRAM_ROWS - 2 * np.arange(16, dtype=np.uint64),
}
_QWEN4 = replace(_QWEN35, arch="qwen4exp", layers=40, width=2048, kv_heads=2, ffn=512, settings=_QWEN4_KEYS)
_QWEN4 = replace(_QWEN4, experts=(256, 8, 512), shared=512)
_GLM = Shape("deepseek2", 47, 2048, 20, 1, 256, 10240, 154880, 1e6, experts=(64, 4, 1536), shared=1536)
_GLM = replace(_GLM, dense_layers=1, latent=(768, 512, 64), settings=_sigmoid_routing(1.8))
_NEMOTRON = Shape("nemotron_h_moe", 52, 2688, 32, 2, 128, 1856, 131072, 1e4, experts=(128, 6, 1856), shared=3712)
_NEMOTRON = replace(_NEMOTRON, mamba=(64, 64, 128, 8), settings=_sigmoid_routing(2.5))
SHAPES = {
    "tiny": Shape("llama", 2, 256, 4, 2, 64, 512, 512, 1e4),
    "tiny-moe": Shape("qwen3moe", 2, 256, 4, 2, 64, 256, 512, 1e6, experts=(8, 2, 256)),
    "llama3-1b": Shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, 5e5, tied=True),
    "llama2-7b": Shape("llama", 32, 4096, 32, 32, 128, 11008, 32000, 1e4),
    "llama3-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, 5e5),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 1e6, tied=True),
    "qwen3-30b-a3b": _QWEN3_MOE,
    "qwen3-30b-a3b-mtp": replace(_QWEN3_MOE, prediction_head=True),  # the real model has no head
    "qwen35-9b": _QWEN35,
    "qwen35-9b-mtp": replace(_QWEN35, prediction_head=True),
    "qwen4-35b-a3b": _QWEN4,
    "qwen4-35b-a3b-mtp": replace(_QWEN4, prediction_head=True),
    "glm-4.7-flash": _GLM,
    "glm-4.7-flash-mtp": replace(_GLM, prediction_head=True),
    "nemotron3-nano": replace(_NEMOTRON, pattern="MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"),
    "gemma4-e4b": replace(_GEMMA4, settings=_E4B),
    "gemma4-26b-a4b": replace(
        _GEMMA4, layers=30, width=2816, heads=16, kv_heads=8, ffn=2112, window=1024, experts=(128, 8, 704)
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 1.5e5, experts=(32, 4, 2880), window=128, settings=_YARN
    ),
}


def metadata(s: Shape) -> dict[str, Any]:
    """By their keys, less the architecture's name."""
    values: dict[str, Any] = {
        "block_count": s.layers,
        "context_length": 32768,
        "embedding_length": s.width,
        "feed_forward_length": s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": s.rope_base,
    }
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    values |= dict.fromkeys(sizes, s.head)
    if s.experts:
        values |= zip(("expert_count", "expert_used_count", "expert_feed_forward_length"), s.experts, strict=True)
    if s.shared and not s.latent:
        values["expert_shared_feed_forward_length"] = s.shared
    if s.latent:
        values |= zip(
            ("attention.q_lora_rank", "attention.kv_lora_rank", "rope.dimension_count"), s.latent, strict=True
        )
        values |= {"attention.key_length": s.latent[1] + s.latent[2], "attention.value_length": s.latent[1]}
        values |= {"attention.key_length_mla": s.head, "attention.value_length_mla": s.head}
        values["leading_dense_block_count"] = s.dense_layers
    if s.mamba:
        heads, size, state, groups = s.mamba
        values |= {"ssm.time_step_rank": heads, "ssm.inner_size": heads * size, "ssm.state_size": state}
        values |= {"ssm.group_count": groups, "ssm.conv_kernel": 4, "rope.scaling.finetuned": False}
        values["attention.layer_norm_epsilon"] = 1e-5
        values["attention.head_count_kv"] = [s.kv_heads * (kind == "*") for kind in s.pattern[: s.layers]]
        values["feed_forward_length"] = [s.ffn * (kind == "E") for kind in s.pattern[: s.layers]]
    if s.arch == "qwen4exp":
        values["attention.compress_ratios"] = [4 * (i % 4 == 3) for i in range(s.layers)] + [4] * s.prediction_head
    if s.prediction_head:
        values |= {"block_count": s.layers + 1, "nextn_predict_layers": 1}
    if s.window:
        values["attention.sliding_window"] = s.window
    if s.delta[0]:
        values |= zip(("ssm.group_count", "ssm.time_step_rank", "ssm.state_size"), s.delta, strict=True)
        values |= {"ssm.inner_size": s.delta[1] * s.delta[2], "ssm.conv_kernel": 4, "full_attention_interval": 4}
        values |= {"rope.dimension_count": s.head // 4, "rope.dimension_sections": [11, 11, 10, 0]}
    if s.arch == "gemma4":
        values |= {f"{key}_swa": s.head for key in sizes} | dict.fromkeys(sizes, s.global_heads[1])
        values["attention.sliding_window_pattern"] = [i % 6 < 5 for i in range(s.layers)]
        values["attention.head_count_kv"] = [_kv_shape(s, i)[0] for i in range(s.layers)]
        values |= {"rope.freq_base_swa": 1e4, "final_logit_softcapping": 30.0, "embedding_length_per_layer_input": 0}
    return values | s.settings


def tensors(s: Shape) -> Tensors:
    shapes: Tensors = {"token_embd": (s.vocab, s.width), "output_norm": (s.width,)}
    if not s.tied:
        shapes["output"] = (s.vocab, s.width)
    if s.arch == "gemma4":
        shapes["rope_freqs"] = (s.global_heads[1] // 2,)
    if each := _per_layer_width(s):
        shapes["per_layer_token_embd"] = (s.vocab, s.layers * each)
        shapes |= {"per_layer_model_proj": (s.layers * each, s.width), "per_layer_proj_norm": (each,)}
    if s.arch == "qwen4exp":
        del shapes["output_norm"]
        rows = int((s.settings["ple.head_offsets"] + s.settings["ple.head_vocab_sizes"]).max())
        shapes["per_layer_token_embd"] = (rows, s.settings["embedding_length_per_layer_input"])
        shapes |= _stream_mixer(s, "output_hc")
    for i in range(s.layers):
        shapes |= {f"blk.{i}.{name}": shape for name, shape in _layer(s, i).items()}
    if s.prediction_head:
        head: Tensors = {"eh_proj": (s.width, 2 * s.width), "enorm": (s.width,), "hnorm": (_streams_width(s),)}
        head |= _stream_mixer(s, "hc_head") if s.arch == "qwen4exp" else {"shared_head_norm": (s.width,)}
        layer = _layer(s, s.layers) | {f"nextn.{name}": shape for name, shape in head.items()}
        shapes |= {f"blk.{s.layers}.{name}": shape for name, shape in layer.items()}
    named = (".bias", ".scale", "ssm_a", "ssm_d")
    return {name if name.endswith(named) else f"{name}.weight": shape for name, shape in shapes.items()}


def _layer(s: Shape, index: int) -> Tensors:
    if s.pattern:
        return _nemotron_layer(s, index)
    recurrent = s.delta[0] and index % 4 < 3 and index < s.layers
    layer = _delta_net(s) if recurrent else _latent_attention(s) if s.latent else _attention(s, index)
    layer |= _feed_forward(s, index)
    if each := _per_layer_width(s):
        layer |= {"inp_gate": (each, s.width), "proj": (s.width, each), "post_norm": (s.width,)}
    if s.arch == "gpt-oss":
        layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    if s.arch == "qwen4exp":
        del layer["attn_norm"], layer["ffn_norm"]
        layer |= _qwen4_parts(s, index)
    return layer


def _per_layer_width(s: Shape) -> int:
    """Of Gemma 4's per-layer embeddings."""
    return int(s.settings.get("embedding_length_per_layer_input", 0)) if s.arch == "gemma4" else 0


def _streams_width(s: Shape) -> int:
    return int(s.settings.get("hyper_connection.count", 1)) * s.width


def _stream_mixer(s: Shape, name: str) -> Tensors:
    width, rank = _streams_width(s), s.settings["hyper_connection.low_rank"]
    return {f"{name}_norm": (width,), f"{name}_down": (rank, width), f"{name}_up": (width, rank)}


def _qwen4_parts(s: Shape, index: int) -> Tensors:
    """The hyper-connections, the indexer of a layer with attention, and what reads the n-gram table."""
    width, shapes = _streams_width(s), _stream_mixer(s, "hc_attn") | _stream_mixer(s, "hc_ffn")
    shapes |= dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (width // s.width, width))
    if index % 4 == 3 or index == s.layers:
        heads, size = (s.settings[f"attention.indexer.{key}"] for key in ("head_count", "key_length"))
        shapes |= {"indexer.q_proj": (heads * size, s.width), "indexer.k_proj": (size, s.width)}
        shapes |= {"indexer.q_norm": (size,), "indexer.k_norm": (size,)}
    if index in s.settings["ple.layers"]:
        shapes |= {"ple_key": (width, s.width), "ple_value": (s.width, s.width), "ple_conv1d": (width, 4)}
        shapes |= {f"ple_norm_{name}": (width,) for name in ("key", "query", "conv")}
    return shapes


def _nemotron_layer(s: Shape, index: int) -> Tensors:
    assert s.mamba
    if s.pattern[index] == "*":
        return _attention(s, index)
    shapes: Tensors = {"attn_norm": (s.width,)}
    if s.pattern[index] == "E":
        absent = "ffn_norm", "ffn_gate_exps", "ffn_gate_shexp"
        return shapes | {name: shape for name, shape in _feed_forward(s, index).items() if name not in absent}
    heads, size, state, groups = s.mamba
    inner, channels = heads * size, heads * size + 2 * groups * state
    shapes |= {"ssm_in": (inner + channels + heads, s.width), "ssm_out": (s.width, inner)}
    shapes |= {"ssm_conv1d": (channels, 4), "ssm_conv1d.bias": (channels,), "ssm_norm": (groups, inner // groups)}
    return shapes | {"ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}


def _latent_attention(s: Shape) -> Tensors:
    assert s.latent
    query_rank, rank, rotated = s.latent
    return {
        "attn_norm": (s.width,),
        "attn_q_a": (query_rank, s.width),
        "attn_q_a_norm": (query_rank,),
        "attn_q_b": (s.heads * s.head, query_rank),
        "attn_kv_a_mqa": (rank + rotated, s.width),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (s.heads, rank, s.head - rotated),
        "attn_v_b": (s.heads, s.head, rank),
        "attn_output": (s.width, s.heads * s.head),
    }


def _kv_shape(s: Shape, layer: int) -> tuple[int, int]:
    return s.global_heads if s.arch == "gemma4" and layer % 6 == 5 else (s.kv_heads, s.head)


def _attention(s: Shape, layer: int) -> Tensors:
    kv_heads, head = _kv_shape(s, layer)
    shapes: Tensors = {
        "attn_norm": (s.width,),
        "attn_q": (s.heads * head * (2 if s.delta[0] else 1), s.width),
        "attn_k": (kv_heads * head, s.width),
        "attn_v": (kv_heads * head, s.width),
        "attn_output": (s.width, s.heads * head),
    }
    if s.arch == "gpt-oss":
        shapes["attn_sinks"] = (s.heads,)
    elif s.arch not in ("llama", "phi3", "nemotron_h_moe"):
        shapes |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    if s.arch == "gemma4" and s.experts and layer % 6 == 5:
        del shapes["attn_v"]
    return shapes


def _delta_net(s: Shape) -> Tensors:
    key_heads, heads, size = s.delta
    channels = (2 * key_heads + heads) * size
    inputs = {"attn_qkv": channels, "attn_gate": heads * size, "ssm_beta": heads, "ssm_alpha": heads}
    vectors = {"attn_norm": s.width, "ssm_a": heads, "ssm_dt.bias": heads, "ssm_norm": size}
    shapes: Tensors = {"ssm_conv1d": (channels, 4), "ssm_out": (s.width, heads * size)}
    shapes |= {name: (rows, s.width) for name, rows in inputs.items()}
    return shapes | {name: (length,) for name, length in vectors.items()}


def _feed_forward(s: Shape, layer: int) -> Tensors:
    shapes: Tensors = {}
    norms = ["post_attention_norm"] if s.arch in ("qwen35", "gpt-oss") else ["ffn_norm"]
    if s.arch.startswith("gemma"):
        norms += ["post_attention_norm", "post_ffw_norm"]
    if not s.experts or s.arch == "gemma4" or layer < s.dense_layers:
        shapes |= {"ffn_gate": (s.ffn, s.width), "ffn_up": (s.ffn, s.width), "ffn_down": (s.width, s.ffn)}
    if s.experts and layer >= s.dense_layers:
        count, _, ffn = s.experts
        shapes |= {"ffn_gate_inp": (count, s.width), "ffn_down_exps": (count, s.width, ffn)}
        if s.arch == "gemma4":
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2", "ffn_gate_inp.scale"]
            shapes |= {"ffn_gate_up_exps": (count, 2 * ffn, s.width), "ffn_down_exps.scale": (count,)}
        else:
            shapes |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (count, ffn, s.width))
        if s.shared:
            shapes |= dict.fromkeys(("ffn_gate_shexp", "ffn_up_shexp"), (s.shared, s.width))
            shapes["ffn_down_shexp"] = (s.width, s.shared)
            shapes |= {"ffn_gate_inp_shexp": (s.width,)} if s.delta[0] else {"exp_probs_b.bias": (count,)}
    return shapes | dict.fromkeys(norms, (s.width,))
