"""Writes gpt2-real.json: transformers' ten best logits, in float32, at each position of a text in the real GPT-2.

Run it in an environment of its own that has torch and transformers.
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"
TEXT = "The café's 3 owners said that water boils at"

tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
best = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(tokens).logits[0].topk(10)
logits = [[round(value, 4) for value in row] for row in best.values.tolist()]
recorded = {"text": TEXT, "tokens": tokens[0].tolist(), "best": best.indices.tolist(), "logits": logits}
Path(__file__).with_name("gpt2-real.json").write_text(json.dumps(recorded) + "\n", "utf-8")
