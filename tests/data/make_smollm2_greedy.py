"""Writes smollm2-greedy.json: what transformers, in float32, generates greedily with SmolLM2-135M-Instruct.

Run it in an environment of its own that has torch and transformers. A prompt is the text as the model sees it, with
any control tokens written out.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 32
MIN_MARGIN = 0.05  # between the two best logits; in a closer race, rounding could rightly pick the other token

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def record(prompt):
    inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=LENGTH, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt_tokens = inputs.input_ids[0].tolist()
    tokens = output.sequences[0, len(prompt_tokens) :].tolist()
    best, second = torch.cat(output.logits).topk(2).values.T
    margin = (best - second).min().item()
    assert len(tokens) == LENGTH and margin >= MIN_MARGIN, (prompt, len(tokens), margin)
    return {"prompt": prompt, "prompt_tokens": prompt_tokens, "tokens": tokens}


question = [{"role": "user", "content": "What is gravity?"}]
prompts = [
    "Once upon a time",
    "Water boils at",
    tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False),
]
lines = ",\n".join(json.dumps(record(prompt)) for prompt in prompts)
Path(__file__).with_name("smollm2-greedy.json").write_text(f"[\n{lines}\n]\n", "utf-8")
