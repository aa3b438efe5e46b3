"""Scripted models: real llama files whose next token depends on the last one alone, as a table says.

Attention and the feed-forward network add nothing, so a token's embedding reaches the output matrix as it is. Each
token of the script has an axis to itself, every other token shares one more, and the output matrix sends each axis to
its successor. All scripted models have one shape, so their kernels are compiled once.
"""

from itertools import pairwise

import numpy as np
from gguf import GGUFWriter, TokenType

WIDTH = 32
VOCABULARY = 288
CONTEXT = 256
START, END = b"<|im_start|>", b"<|im_end|>"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]


def _spelled(token):
    """In GPT-2's alphabet."""
    return "".join(chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in token)


def write_scripted(
    path,
    *scripts,
    template=CHATML,
    name="scripted",
    margin=40.0,
    add_bos=False,
    architecture="llama",
    controls=(),
    ctx=CONTEXT,
    customize=None,
    **options,
):
    """Each script is a list of tokens, as bytes, in which each leads to the next.

    Any token that leads nowhere else leads to the first of the first script, so that script is the usual reply.
    Text is encoded a byte a token, with the byte as its id. A successor's logit is `margin`, and all others are 0.
    `customize` may change the `GGUFWriter`, which is made with `options`, just before it writes.
    """
    successors = dict(pair for script in scripts for pair in pairwise(script))
    singles = [bytes([byte]) for byte in range(256)]
    tokens = list(dict.fromkeys([*singles, START, END, *(token for script in scripts for token in script)]))
    tokens += [b"spare%d" % index for index in range(len(tokens), VOCABULARY)]
    assert len(tokens) == VOCABULARY and len(successors) < WIDTH

    axes = {token: axis for axis, token in enumerate(successors, 1)}
    embedding = np.eye(WIDTH, dtype=np.float32)[[axes.get(token, 0) for token in tokens]]
    output = np.zeros_like(embedding)
    for axis, successor in enumerate([scripts[0][0], *successors.values()]):
        output[tokens.index(successor), axis] = 1

    writer = GGUFWriter(path, architecture, **options)
    writer.add_name(name)
    writer.add_block_count(1)
    writer.add_context_length(ctx)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([_spelled(token) for token in tokens])
    controls = (START, END, *controls)
    writer.add_token_types([TokenType.CONTROL if token in controls else TokenType.NORMAL for token in tokens])
    writer.add_token_merges(["spare 0"])  # the list can't be empty, and no text reaches this one
    writer.add_bos_token_id(tokens.index(START))
    writer.add_eos_token_id(tokens.index(END))
    writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)

    writer.add_tensor("token_embd.weight", embedding)
    for norm in ("attn_norm", "ffn_norm"):
        writer.add_tensor(f"blk.0.{norm}.weight", np.ones(WIDTH, np.float32))
    for matrix in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{matrix}.weight", np.zeros((WIDTH, WIDTH), np.float32))
    writer.add_tensor("output_norm.weight", np.full(WIDTH, margin / WIDTH**0.5, np.float32))
    writer.add_tensor("output.weight", output)
    if customize:
        customize(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def chatml(*contents, system=None):
    """The prompt that `CHATML` makes of messages from the user and the assistant in turn."""
    messages = [("system", system)] if system else []
    messages += [("assistant" if index % 2 else "user", content) for index, content in enumerate(contents)]
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages) + "<|im_start|>assistant\n"
