"""Llama in float64 NumPy, over weights that `gguf` reads and dequantizes. It shares no code with vkinfer."""

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, quants


class Reference:
    """Keys and values are rounded to `kv_type`, and the inputs of matrices to `input_type`, as `gguf` rounds."""

    def __init__(self, path, kv_type="f32", input_type="f32"):
        reader = GGUFReader(path)
        self._fields, self._kv_type, self._input_type = reader.fields, kv_type, input_type
        self._weights = {t.name: quants.dequantize(t.data, t.tensor_type).astype(np.float64) for t in reader.tensors}

    def logits(self, tokens):
        x = self._weights["token_embd.weight"][tokens]
        for block in (f"blk.{index}" for index in range(self._setting("block_count"))):
            x = x + self._attention(block, self._norm(f"{block}.attn_norm", x))
            x = x + self._feed_forward(block, self._norm(f"{block}.ffn_norm", x))
        return self._linear(
            "output" if "output.weight" in self._weights else "token_embd", self._norm("output_norm", x)
        )

    def _setting(self, key):
        return self._fields[f"llama.{key}"].contents()

    def _linear(self, name, x):
        return _rounded(x, self._input_type) @ self._weights[f"{name}.weight"].T + self._weights.get(f"{name}.bias", 0)

    def _norm(self, name, x):
        epsilon = self._setting("attention.layer_norm_rms_epsilon")
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * self._weights[f"{name}.weight"]

    def _feed_forward(self, block, x):
        gate, up = self._linear(f"{block}.ffn_gate", x), self._linear(f"{block}.ffn_up", x)
        return self._linear(f"{block}.ffn_down", gate * np.exp(-np.logaddexp(0, -gate)) * up)

    def _attention(self, block, x):
        count, size = len(x), self._setting("attention.key_length")
        q, k, v = (self._linear(f"{block}.attn_{n}", x).reshape(count, -1, size).swapaxes(0, 1) for n in "qkv")
        q, k = self._rotated(q), self._rotated(k)
        k, v = (_rounded(heads, self._kv_type).repeat(len(q) // len(heads), axis=0) for heads in (k, v))
        scores = np.where(np.tri(count, dtype=bool), q @ k.swapaxes(1, 2) / np.sqrt(size), -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        return self._linear(f"{block}.attn_output", mixed.swapaxes(0, 1).reshape(count, -1))

    def _rotated(self, heads):
        """Each pair of neighbours in [head, position, size] turns as a complex number."""
        _, count, size = heads.shape
        frequencies = self._setting("rope.freq_base") ** (-np.arange(0, size, 2) / size)
        angles = np.outer(np.arange(count), frequencies / self._weights.get("rope_freqs.weight", 1))
        return (np.ascontiguousarray(heads).view(np.complex128) * np.exp(1j * angles)).view(np.float64)


def _rounded(values, type_name):
    kind = GGMLQuantizationType[type_name.upper()]
    return quants.dequantize(quants.quantize(np.ascontiguousarray(values, np.float32), kind), kind).astype(np.float64)
