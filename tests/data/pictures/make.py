"""Writes the fixtures of this folder: tiny random models that read pictures, and transformers' logits for a chat.

    python make.py CONVERTER [NAME...] [--seed N] [--out FOLDER]

It needs torch, torchvision and transformers. CONVERTER is the folder of llama.cpp's convert_hf_to_gguf.py, which writes
NAME.gguf and mmproj-NAME.gguf. NAME.npz has the chat's two pictures, the tokens that transformers' processor makes of
it, and the logits at some of its positions.
"""

# ruff: noqa: C408 (settings read best as keywords)

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SPECIALS = [
    *("<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILES),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<|image>", "<image|>", "<|image|>"),
    *("<|audio>", "<audio|>", "<|audio|>", "<|video|>"),
]
TOKENS = [*SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ"]
MERGES = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]  # runs of newlines, as Gemma's vocabulary has them
IDS = {token: index for index, token in enumerate(TOKENS)}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACE' }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CHAT = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]},
    {"role": "assistant", "content": "A cat."},
    {"role": "user", "content": [{"type": "text", "text": "And"}, {"type": "image"}]},
]
HALVES = dict(image_mean=[0.5, 0.4, 0.6], image_std=[0.5, 0.3, 0.4])
TEXT = dict(
    vocab_size=len(TOKENS), hidden_size=64, intermediate_size=32, num_hidden_layers=3, num_attention_heads=2,
    num_key_value_heads=1, head_dim=32, max_position_embeddings=1024, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
TOWER = dict(hidden_size=48, intermediate_size=40, num_hidden_layers=2, num_attention_heads=2, patch_size=4)


def tokenizer(**named):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(IDS, MERGES))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.add_special_tokens(SPECIALS)
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", extra_special_tokens=named)


def smolvlm():
    config = hf.Idefics3Config(
        text_config=TEXT | dict(model_type="llama"), vision_config=TOWER | dict(image_size=32), scale_factor=2,
        image_token_id=IDS["<image>"], pad_token_id=0,
    )  # fmt: skip
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32}, **HALVES)
    return hf.Idefics3ForConditionalGeneration(config), hf.Idefics3Processor(images, tokenizer(), 16), "<image>"


def qwen(kind, text, deepstack=None):
    vision = dict(depth=3, hidden_size=48, intermediate_size=40, num_heads=2, patch_size=4, out_hidden_size=64)
    vision |= dict(num_position_embeddings=49) | ({"deepstack_visual_indexes": deepstack} if deepstack else {})
    marks = dict(image="image_pad", video="video_pad", vision_start="vision_start", vision_end="vision_end")
    ids = {f"{name}_token_id": IDS[f"<|{mark}|>"] for name, mark in marks.items()}
    model = kind(kind.config_class(text_config=TEXT | text, vision_config=vision, **ids))
    size = {"shortest_edge": 64 * 8**2, "longest_edge": 4096 * 8**2}  # as many tokens as the published models allow
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, size=size, **HALVES)
    processor = hf.Qwen3VLProcessor(images, tokenizer(), hf.Qwen3VLVideoProcessor())
    return model, processor, "<|vision_start|><|image_pad|><|vision_end|>"


def qwen_rope(sections, **more):
    return {"rope_parameters": dict(rope_type="default", rope_theta=200.0, mrope_section=sections, **more)}


def hybrid():
    return qwen_rope([3, 3, 2], partial_rotary_factor=0.5) | dict(
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], full_attention_interval=2,
        linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=1, linear_num_value_heads=2,
    )  # fmt: skip


def qwen4():
    text = hybrid() | dict(
        num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32,
        hc_count=2, hc_lowrank=16, output_gate_type="sigmoid", ple_layer_ids=[1], ple_embed_dim=64, ngram_size=3,
        heads_per_ngram=1, ngram_vocab_size_base=50, split_ngram_parts=2, indexer_n_heads=8, indexer_kv_heads=1,
        indexer_head_dim=16, indexer_budget=32, indexer_compress_ratio=8,
    )  # fmt: skip
    return qwen(hf.Qwen4ExpForConditionalGeneration, text)


def gemma3():
    text = TEXT | dict(num_hidden_layers=6, hidden_size=32, sliding_window=24, query_pre_attn_scalar=32)
    config = hf.Gemma3Config(
        text_config=text, vision_config=TOWER | dict(image_size=48, vision_use_head=False), mm_tokens_per_image=36,
        image_token_index=IDS["<image_soft_token>"],
    )  # fmt: skip
    images = hf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}, image_seq_length=36, **HALVES)
    named = tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    processor = hf.Gemma3Processor(images, named, image_seq_length=36)
    return hf.Gemma3ForConditionalGeneration(config), processor, "<start_of_image>"


def gemma4(large, unified=False):
    """The small models clip their tower's layers. The large ones standardize its output, and attend both ways."""
    text = TEXT | dict(layer_types=["sliding_attention"] * 2 + ["full_attention"], sliding_window=96)
    text |= dict(global_head_dim=32, use_bidirectional_attention="vision" if large else None)
    text |= dict(hidden_size_per_layer_input=0 if large else 8, vocab_size_per_layer_input=len(TOKENS))
    marks = dict(boi="<|image>", eoi="<image|>", image="<|image|>", boa="<|audio>", eoa="<audio|>", audio="<|audio|>")
    named = tokenizer(**{f"{name}_token": mark for name, mark in marks.items()})
    if unified:
        text["sliding_window"] = 288  # longer than a picture, as the published model's is
        vision = dict(patch_size=4, mm_embed_dim=64, output_proj_dims=64, mm_posemb_size=280)
        config = hf.Gemma4UnifiedConfig(
            text_config=text,
            vision_config=vision,
            audio_config=dict(audio_embed_dim=8),
            image_token_id=IDS["<|image|>"],
        )
        parts = hf.Gemma4UnifiedAudioFeatureExtractor(), hf.Gemma4UnifiedImageProcessor(patch_size=4), named
        processor = hf.Gemma4UnifiedProcessor(*parts, hf.Gemma4UnifiedVideoProcessor())
        return hf.Gemma4UnifiedForConditionalGeneration(config), processor, "<|image|>"
    vision = TOWER | dict(num_key_value_heads=2, head_dim=24, position_embedding_size=128)
    vision |= dict(use_clipped_linears=not large, standardize=large)
    config = hf.Gemma4Config(text_config=text, vision_config=vision, image_token_id=IDS["<|image|>"])
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessorPil(patch_size=4), named
    return hf.Gemma4ForConditionalGeneration(config), hf.Gemma4Processor(*parts, hf.Gemma4VideoProcessor()), "<|image|>"


RECIPES = {
    "smolvlm": smolvlm,
    "qwen3vl": lambda: qwen(hf.Qwen3VLForConditionalGeneration, qwen_rope([7, 5, 4]), [0, 1]),
    "qwen35": lambda: qwen(hf.Qwen3_5ForConditionalGeneration, hybrid()),
    "qwen4exp": qwen4,
    "gemma3": gemma3,
    "gemma4": lambda: gemma4(large=False),
    "gemma4-large": lambda: gemma4(large=True),
    "gemma4-unified": lambda: gemma4(large=True, unified=True),
}


def randomize(model):
    """Gives every tensor values that show in the logits."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn_like(tensor)
        if name.endswith(("put_min", "put_max")):
            value = (1.2 + torch.rand_like(tensor)) * (-1 if name.endswith("min") else 1)
        elif name.endswith("A_log"):
            value = torch.rand_like(tensor) * 3 - 3.5
        elif name.endswith("std_scale"):
            value = 1 + noise / 4
        elif name.endswith("bias"):
            value = noise * 0.3
        elif tensor.ndim == 1:
            sharpens = "Gemma4" in type(model).__name__ and name.endswith(("q_norm.weight", "k_norm.weight"))
            value = (tensor + noise / 4) * (0.55 if sharpens else 1)  # Gemma 4 doesn't scale its scores
        elif "embed_tokens" in name or "lm_head" in name or "pos" in name.replace("post", ""):
            value = noise / 3
        else:
            value = noise / (tensor[0].numel() if "patch" in name else tensor.shape[-1]) ** 0.5
        tensor.copy_(value.half())


def convert(model, processor, template, path):
    import conversion
    import gguf

    def set_vocab(self):
        writer = self.gguf_writer
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("llama-bpe")
        writer.add_token_list(TOKENS)
        writer.add_token_types([3 if token in SPECIALS else 1 for token in TOKENS])
        writer.add_token_merges([" ".join(pair) for pair in MERGES])
        writer.add_add_bos_token(False)
        writer.add_pad_token_id(0)
        writer.add_eos_token_id(2)
        writer.add_chat_template(template)

    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        model.save_pretrained(folder)
        if isinstance(model, hf.Gemma3ForConditionalGeneration):  # the converter knows only the published names
            saved = load_file(file := folder / "model.safetensors")
            save_file({name.replace("tower.", "tower.vision_model."): each for name, each in saved.items()}, file)
        processor.image_processor.save_pretrained(folder)
        processor.tokenizer.save_pretrained(folder)
        for projects, output in ((False, path), (True, path.with_name(f"mmproj-{path.name}"))):
            hparams, name = conversion.ModelBase.load_hparams(folder, False), type(model).__name__
            if "linear_attention" in hparams["text_config"].get("layer_types", ()):  # the published names
                hparams["text_config"] |= {key: hybrid()[key] for key in ("layer_types", "full_attention_interval")}
            hparams["text_config"] |= {"global_head_dim": 32} if "Gemma4" in name else {}
            name = "LlamaForCausalLM" if "Idefics" in name and not projects else name
            kind = conversion.get_model_class(name, mmproj=projects)
            kind.set_vocab, kind.no_mtp = set_vocab, True
            kind(folder, gguf.LlamaFileType.MOSTLY_F16, output, hparams=hparams, model_name=path.stem).write()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("converter")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    sys.path.insert(0, arguments.converter)
    for name in arguments.names or RECIPES:
        torch.manual_seed(arguments.seed)
        model, processor, placeholder = RECIPES[name]()
        randomize(model.eval())
        rng, template = np.random.default_rng(arguments.seed), TEMPLATE.replace("PLACE", placeholder)
        blots = (Image.fromarray(rng.integers(0, 256, (7, 7, 3), np.uint8)) for _ in range(2))
        pictures = [blot.resize(size) for blot, size in zip(blots, [(93, 54), (27, 45)], strict=True)]
        text = processor.apply_chat_template(CHAT, template, add_generation_prompt=True, tokenize=False)
        inputs = processor(text=text, images=[pictures], return_tensors="pt", add_special_tokens=False)
        tokens, logits = inputs["input_ids"][0].numpy(), model(**inputs, use_cache=False).logits[0].half().numpy()
        places = np.flatnonzero((tokens != model.config.image_token_id) | (np.arange(len(tokens)) % 16 == 0))
        convert(model, processor, template, arguments.out / f"{name}.gguf")
        saved = dict(first=pictures[0], second=pictures[1], tokens=tokens, places=places, logits=logits[places])
        np.savez_compressed(arguments.out / f"{name}.npz", **saved)
        print(name, len(tokens), flush=True)


if __name__ == "__main__":
    main()
