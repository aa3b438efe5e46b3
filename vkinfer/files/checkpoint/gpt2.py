"""GPT-2: learned positions, LayerNorm, a bias on everything, and matrices stored as [input, output]."""

from gguf import GGUFWriter

from vkinfer.files.checkpoint.reader import Checkpoint, Weight


def describe(checkpoint: Checkpoint, writer: GGUFWriter) -> dict[str, Weight]:
    config = checkpoint.config
    checkpoint.expect("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    checkpoint.expect("scale_attn_weights", True)
    checkpoint.expect("scale_attn_by_inverse_layer_idx", False)
    width, layers, context, vocabulary = (config[key] for key in ("n_embd", "n_layer", "n_positions", "vocab_size"))
    ffn_width = config.get("n_inner") or 4 * width

    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn_width)
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])

    prefix = "" if "wte.weight" in checkpoint.weights else "transformer."  # saved without or with its head
    weights = {
        "token_embd.weight": checkpoint.weight(f"{prefix}wte.weight", vocabulary, width),
        "position_embd.weight": checkpoint.weight(f"{prefix}wpe.weight", context, width),
    }

    def add(name: str, source: str, *shape: int) -> None:
        weight = checkpoint.weight(f"{prefix}{source}.weight", *shape)
        weights[f"{name}.weight"] = weight.transposed() if len(shape) > 1 else weight
        weights[f"{name}.bias"] = checkpoint.weight(f"{prefix}{source}.bias", shape[-1])

    for layer in range(layers):
        add(f"blk.{layer}.attn_norm", f"h.{layer}.ln_1", width)
        add(f"blk.{layer}.attn_qkv", f"h.{layer}.attn.c_attn", width, 3 * width)
        add(f"blk.{layer}.attn_output", f"h.{layer}.attn.c_proj", width, width)
        add(f"blk.{layer}.ffn_norm", f"h.{layer}.ln_2", width)
        add(f"blk.{layer}.ffn_up", f"h.{layer}.mlp.c_fc", width, ffn_width)
        add(f"blk.{layer}.ffn_down", f"h.{layer}.mlp.c_proj", ffn_width, width)
    add("output_norm", "ln_f", width)
    return weights | checkpoint.output_matrix(weights["token_embd.weight"], config.get("tie_word_embeddings", True))
