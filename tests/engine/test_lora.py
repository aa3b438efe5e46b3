"""LoRA adapters, against models that NumPy has merged them into."""

import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader, GGUFWriter, quants
from safetensors.numpy import load_file, save_file

import vkinfer
from tests.engine.models import LLAMA, TOKENS, TOLERANCE, fixture, llama_tensors, load, write_variation
from tests.engine.reference import Reference
from tests.files.samples import write_checkpoint, write_json
from tests.files.test_convert_recorded import converted
from tests.rig import error
from vkinfer.engine.settings import parse_adapter
from vkinfer.engine.survey import Survey
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf
from vkinfer.files.lora import read_adapters


def factors(shapes, rank, seed=0):
    """For each matrix, a `down` and an `up` whose product is a tenth of the size of usual weights."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(0, columns**-0.5, (rank, columns)), rng.normal(0, 0.1 * rank**-0.5, (rows, rank)))
        for name, (rows, columns) in shapes.items()
    }


def write_gguf(path, pairs, alpha=0, architecture="llama"):
    writer = GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, pair in pairs.items():
        for letter, values in zip("ab", pair, strict=False):
            writer.add_tensor(f"{name}.lora_{letter}", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_peft(folder, pairs, extra=None, **config):
    folder.mkdir()
    tensors = {
        f"base_model.model.{name.removesuffix('.weight')}.lora_{letter}.weight": values.astype(np.float32)
        for name, pair in pairs.items()
        for letter, values in zip("AB", pair, strict=True)
    }
    save_file(tensors | (extra or {}), folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 8} | config)
    return folder


def matrices(tensors, pattern):
    return {name: each.shape for name, each in tensors.items() if each.ndim == 2 and re.search(pattern, name)}


def merged(tensors, *scaled):
    tensors = dict(tensors)
    for pairs, scale in scaled:
        tensors |= {name: (tensors[name] + scale * up @ down).astype(np.float32) for name, (down, up) in pairs.items()}
    return tensors


def test_two_adapters_with_scales_give_the_logits_of_the_merged_model(tmp_path):
    tensors = llama_tensors()
    first, second = factors(matrices(tensors, "^blk"), 16), factors(matrices(tensors, r"1\.(attn_v|ffn_up)"), 3, 1)
    whole = write_variation(tmp_path / "merged.gguf", merged(tensors, (first, 2), (second, -1.5)))
    adapters = [write_gguf(tmp_path / "a.gguf", first, alpha=32), f"{write_gguf(tmp_path / 'b.gguf', second)}:-1.5"]
    expected = Reference(whole).logits(TOKENS[:40])
    assert error(Reference(LLAMA).logits(TOKENS[:40]), expected) > 10 * TOLERANCE
    with load(lora=adapters) as model:
        assert max(error(model.logits(TOKENS[:40], chunk), expected) for chunk in (1, None)) <= TOLERANCE


@pytest.mark.slow
def test_quantized_weights_and_a_tied_output_matrix(tmp_path):
    tensors, kind = llama_tensors(), GGMLQuantizationType.Q4_0
    pairs = factors(matrices(tensors, "^blk") | {"output.weight": tensors["token_embd.weight"].shape}, 8)
    blocks = {name: quants.quantize(tensors[name].astype(np.float32), kind) for name in matrices(tensors, "^blk")}
    rounded = {name: quants.dequantize(data, kind) for name, data in blocks.items()}
    exact = merged(rounded | {"output.weight": tensors["token_embd.weight"]}, (pairs, 1))
    expected = Reference(write_variation(tmp_path / "merged.gguf", exact)).logits(TOKENS[:40])
    plain = Reference(write_variation(tmp_path / "rounded.gguf", rounded)).logits(TOKENS[:40])
    quantized = write_variation(tmp_path / "q4_0.gguf", blocks, kind=kind)
    with load(quantized) as model:
        rounding = max(error(model.logits(TOKENS[:40], chunk), plain) for chunk in (1, None))
    with load(quantized, lora=write_gguf(tmp_path / "a.gguf", pairs)) as model:
        assert max(error(model.logits(TOKENS[:40], chunk), expected) for chunk in (1, None)) <= TOLERANCE + rounding


@pytest.mark.parametrize("name", ["phi3", "gpt2", "gemma4", "qwen35"])
@pytest.mark.slow
def test_families_that_merge_rename_or_share_their_layers(name, tmp_path):
    path, tokens, plain = fixture(name)
    tensors = llama_tensors(path)
    pairs = factors(matrices(tensors, r"^blk\.[0-3]\.(attn|ffn|ssm_(out|beta|alpha))"), 4)
    with load(write_variation(tmp_path / "merged.gguf", merged(tensors, (pairs, 1)), original=path)) as model:
        expected = model.logits(tokens)
    assert error(plain, expected) > 5 * TOLERANCE
    with load(path, lora=write_gguf(tmp_path / "a.gguf", pairs, architecture=name)) as model:
        assert max(error(model.logits(tokens, chunk), expected) for chunk in (1, None)) <= TOLERANCE


@pytest.mark.slow
def test_a_peft_folder_gives_the_logits_of_the_merged_checkpoint(tmp_path):
    base = write_checkpoint(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    pairs = factors(matrices(weights, "_proj|lm_head"), 4)
    own = {name: pair for name, pair in pairs.items() if "layers.1.self_attn.q_proj" in name}
    whole = write_checkpoint(tmp_path / "merged", merged(weights, (pairs, 0.5 * 4 / 2), (own, 0.5 * (12 - 4) / 2)))
    untrained = {"model.visual.blocks.0.attn.qkv": (np.ones((4, 8)), np.zeros((24, 4)))}
    settings = {"lora_alpha": 4, "use_rslora": True, "alpha_pattern": {r"1\.self_attn\.q_proj": 12}}
    adapter = write_peft(tmp_path / "adapter", pairs | untrained, **settings)
    for folder in base, whole:
        convert(str(folder), folder.with_suffix(".gguf"), "f16")
    tokens = list(range(30, 50))
    with load(base.with_suffix(".gguf"), 32, lora=(adapter, 0.5)) as model:
        assert error(model.logits(tokens), Reference(whole.with_suffix(".gguf")).logits(tokens)) <= TOLERANCE


@pytest.mark.parametrize("name", ["qwen35moe", "granitehybrid", "nemotron_h", "lfm2", "smollm3", "deepseek2"])
def test_peft_s_rows_are_ordered_as_the_converter_orders_the_model_s(name, tmp_path):
    base = {tensor.name: np.array(tensor.data, np.float32) for tensor in GGUFReader(converted(name, tmp_path)).tensors}
    weights = load_file(tmp_path / "model.safetensors")
    shapes = matrices(weights, r"^(?!mtp)(?!.*(\.experts\.|kv_b_proj)).*layers.*(_proj|_linear|\.w\d)")
    pairs = factors(shapes, 2)
    save_file(merged(weights, (pairs, 4)), tmp_path / "model.safetensors")
    convert(str(tmp_path), tmp_path / "merged.gguf", "f16")
    whole = read_gguf(tmp_path / "merged.gguf")
    updates = read_adapters([(write_peft(tmp_path / "adapter", pairs), 1)], whole)
    assert len(updates) == len(pairs)
    for layer, (update,) in updates.items():
        parts = [layer] if f"{layer}.weight" in base else [layer.replace("gate_up", part) for part in ("gate", "up")]
        names = [f"{part}.weight" for part in parts]
        change = np.concatenate([whole.tensors[each].floats() - base[each] for each in names])
        assert np.linalg.norm(update.up.astype(float) @ update.down - change) < 0.02 * np.linalg.norm(change), layer
    Survey(whole, "f16", updates=updates)


WIDTH = llama_tensors()["token_embd.weight"].shape[1]


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ({"blk.0.attn_q.weight": (WIDTH, WIDTH + 2)}, {}, r"'blk.0.attn_q.weight', by .* trained on"),
        ({"blk.9.attn_q.weight": (WIDTH, WIDTH)}, {}, "'blk.9.attn_q.weight', which this model doesn't have"),
        ({"blk.0.attn_q.weight": (WIDTH, WIDTH)}, {"architecture": "qwen2"}, "'blk.0.attn_q.weight' of a 'qwen2'"),
        ({"token_embd.weight": (300, WIDTH)}, {}, "'token_embd.weight', which vkinfer can't adapt"),
        ({"blk.0.attn_q.weight": (WIDTH, WIDTH)}, {"alpha": 1e12}, "NaN or too large"),
        ({}, {}, "changes nothing"),
    ],
)
def test_a_gguf_adapter_that_does_not_fit_is_refused_by_its_tensor(tmp_path, shapes, options, message):
    with pytest.raises(vkinfer.VkinferError, match=message):
        load(lora=write_gguf(tmp_path / "a.gguf", factors(shapes, 2), **options))


@pytest.mark.parametrize(
    ("module", "rows", "options", "message"),
    [
        ("self_attn.q_proj", WIDTH + 1, {}, "layers.0.self_attn.q_proj', which has another shape"),
        ("self_attn.o_proj", 2 * WIDTH, {}, "layers.0.self_attn.o_proj', by "),
        ("mlp.experts.0.up_proj", WIDTH, {}, "experts.0.up_proj', which vkinfer can't adapt"),
        ("self_attn.o_proj", WIDTH, {"use_dora": True}, "use_dora"),
        ("self_attn.o_proj", WIDTH, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ("self_attn.o_proj", WIDTH, {"peft_type": "IA3"}, "peft_type"),
        ("self_attn.o_proj", WIDTH, {"lora_alpha": "high"}, "lora_alpha"),
        ("self_attn.o_proj", WIDTH, {"extra": {"base_model.model.lm_head.weight": np.ones(2)}}, "lm_head.weight"),
    ],
)
def test_a_peft_folder_that_does_not_fit_is_refused_by_name(tmp_path, module, rows, options, message):
    with pytest.raises(vkinfer.VkinferError, match=message):
        load(lora=write_peft(tmp_path / "a", factors({f"model.layers.0.{module}": (rows, WIDTH)}, 2), **options))


def test_what_is_no_adapter_is_refused(tmp_path):
    half = write_gguf(tmp_path / "half.gguf", {"blk.0.attn_q.weight": [np.ones((2, WIDTH))]})
    cases = {LLAMA: "not a LoRA adapter", tmp_path: "no adapter_config.json", "absent:2": "no LoRA adapter at 'absent'"}
    for lora, message in (cases | {half: "not one of a LoRA's pairs", 3: "a path", (LLAMA, np.nan): "a path"}).items():
        with pytest.raises(vkinfer.VkinferError, match=message):
            load(lora=lora)


def test_a_colon_in_a_name_is_no_scale(tmp_path):
    (odd := tmp_path / "run:2").touch()
    assert [parse_adapter(f"{odd}{end}") for end in ("", ":.5", ":-2.")] == [(odd, 1), (odd, 0.5), (odd, -2)]
