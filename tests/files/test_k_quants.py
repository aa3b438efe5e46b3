"""The K-quants that `convert` writes, decoded by `gguf` and compared with those of llama-quantize."""

import gguf
import numpy as np
import pytest

from tests.files.samples import llama_cpp, write_checkpoint
from vkinfer.errors import VkinferError
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf
from vkinfer.files.k_quants import K_QUANTS, quantize_k
from vkinfer.files.mixes import MIXES, choose_types

K_MIXES = [mix for mix, type in MIXES.items() if type in K_QUANTS]
each_type = pytest.mark.parametrize("type", K_QUANTS, ids=lambda type: type.name)


def write_model(folder, layers, change=lambda weights: None):
    """Its rows are one block long, and its weights have heavy tails, as trained ones do. Its norms' gains are 1."""
    block = {"input_layernorm": (256,), "post_attention_layernorm": (256,), "mlp.down_proj": (256, 256)}
    block |= {f"self_attn.{name}_proj": (rows, 256) for name, rows in {"q": 256, "k": 64, "v": 64, "o": 256}.items()}
    block |= {f"mlp.{name}_proj": (256, 256) for name in ("gate", "up")}
    shapes = {"model.embed_tokens": (320, 256), "model.norm": (256,), "lm_head": (320, 256)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": (random.standard_t(5, size) / 32).astype(np.float16) for name, size in shapes.items()}
    weights |= {name: np.ones_like(gains) for name, gains in weights.items() if "norm" in name}
    change(weights)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": layers, "num_key_value_heads": 1}
    return write_checkpoint(folder, weights, **sizes)


def converted(folder, mix):
    convert(str(folder), folder.with_suffix(f".{mix}"), mix)
    return read_gguf(folder.with_suffix(f".{mix}"))


def by_llama_quantize(source, mix):
    llama_cpp("llama-quantize", source.path, source.path.with_suffix(f".their-{mix}"), mix, 1)
    return read_gguf(source.path.with_suffix(f".their-{mix}"))


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.type).reshape(tensor.shape)


def round_trip(weights, type):
    weights = np.asarray(weights, np.float32)
    return gguf.dequantize(quantize_k(weights, type, np.ones(weights.shape[-1], np.float32)), type)


@pytest.mark.parametrize("mix", ["q2_k", "q3_k_s", "q4_k_m", "q5_k_s", "q6_k"])
def test_no_tensor_is_less_exact_than_llama_quantize_s(tmp_path, mix):
    folder = write_model(tmp_path / "model", layers=1)
    exact = converted(folder, "f16")
    theirs, ours = by_llama_quantize(exact, mix), converted(folder, mix)
    assert ours.metadata.integer("general.file_type") == theirs.metadata.integer("general.file_type")
    for name, tensor in exact.tensors.items():
        assert ours.tensors[name].type == theirs.tensors[name].type, name
        our_error, their_error = (np.linalg.norm(values(f.tensors[name]) - values(tensor)) for f in (ours, theirs))
        assert our_error <= their_error, name


def test_q6_k_keeps_the_large_weights_as_well_as_llama_quantize(tmp_path):
    folder = write_model(tmp_path / "model", layers=1)
    exact = converted(folder, "f16")
    weights = values(exact.tensors["output.weight"])
    ours, theirs = (
        values(f.tensors["output.weight"]) for f in (converted(folder, "q6_k"), by_llama_quantize(exact, "q6_k"))
    )
    assert np.linalg.norm(weights * (ours - weights)) <= np.linalg.norm(weights * (theirs - weights))


@pytest.mark.parametrize("mix", ["q3_k_m", "q5_k_m"])
def test_outputs_are_more_exact_than_llama_quantize_s_where_a_norm_amplifies_a_few_inputs(tmp_path, mix):
    def amplify(weights):
        for offset, gains in enumerate(gains for name, gains in weights.items() if "norm" in name):
            gains[offset::64] = -20  # each norm picks other columns

    folder = write_model(tmp_path / "model", 1, amplify)
    exact = converted(folder, "f16")
    files = converted(folder, mix), by_llama_quantize(exact, mix)
    readers = {"output": "output_norm"} | {f"blk.0.attn_{part}": "blk.0.attn_norm" for part in "qkv"}
    for matrix, norm in (readers | {f"blk.0.ffn_{part}": "blk.0.ffn_norm" for part in ("gate", "up")}).items():
        weights, gains = (values(exact.tensors[f"{name}.weight"]) for name in (matrix, norm))
        ours, theirs = (np.square((values(f.tensors[f"{matrix}.weight"]) - weights) * gains).sum() for f in files)
        assert ours < 0.75 * theirs, matrix


@pytest.mark.parametrize("usual", [0, 1e-40, 1])
@pytest.mark.filterwarnings("error")
def test_no_gain_spoils_the_other_columns(tmp_path, usual):
    def distort(weights):
        weights["model.norm.weight"] = np.where(np.arange(256) % 16, usual, 3e38).astype(np.float32)

    folder = write_model(tmp_path / "model", 1, distort)
    exact, rounded = (values(converted(folder, mix).tensors["output.weight"]) for mix in ("f16", "q6_k"))
    assert np.linalg.norm(rounded - exact) < 0.04 * np.linalg.norm(exact)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Enough layers for every rule that counts them, of zeros, which are the quickest to quantize."""

    def clear(weights):
        weights |= {name: np.zeros_like(values) for name, values in weights.items()}

    return converted(write_model(tmp_path_factory.mktemp("deep") / "model", 17, clear), "f16")


@pytest.mark.parametrize("mix", K_MIXES)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(deep, mix):
    ours = choose_types({name: tensor.shape for name, tensor in deep.tensors.items()}, mix)
    assert ours == {name: tensor.type for name, tensor in by_llama_quantize(deep, mix).tensors.items()}


@pytest.mark.parametrize("mix", ["q3_k_s", "q4_k_s", "q5_k_s", "q6_k"])
def test_rows_that_are_no_whole_blocks_fall_back_as_in_llama_quantize(tmp_path, mix):
    folder = write_checkpoint(tmp_path / "model")
    files = converted(folder, mix), by_llama_quantize(converted(folder, "f16"), mix)
    ours, theirs = ({name: tensor.type for name, tensor in file.tensors.items()} for file in files)
    assert ours == theirs


@each_type
@pytest.mark.filterwarnings("error")
def test_degenerate_blocks(type):
    assert not round_trip([np.zeros(256), np.full(256, 1e-30), np.full(256, -1e-44)], type).any()
    for block in (np.full(256, 0.5), np.full(256, -0.5), np.eye(256)[7] * 900, np.eye(256)[255] * -900):
        np.testing.assert_allclose(round_trip([block], type)[0], block, atol=0.005 * np.abs(block).max())


@each_type
def test_a_row_does_not_depend_on_the_rest_of_its_matrix(type):
    random = np.random.default_rng(1)
    matrix, importance = random.standard_normal((300, 512), np.float32), 1 + random.exponential(size=512)
    np.testing.assert_array_equal(quantize_k(matrix, type, importance)[-2:], quantize_k(matrix[-2:], type, importance))


@pytest.mark.parametrize("value", [1e12, -3e38])
def test_weights_that_no_unit_can_express_are_refused(tmp_path, value):
    def enlarge(weights):
        weights["lm_head.weight"] = np.full((320, 256), value, np.float32)

    with pytest.raises(VkinferError, match=r"output\.weight has values too large for Q6_K"):
        converted(write_model(tmp_path / "model", 1, enlarge), "q4_k_m")
