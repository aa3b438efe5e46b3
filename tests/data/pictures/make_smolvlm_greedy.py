"""Writes smolvlm-greedy.json: what transformers makes the real SmolVLM-256M-Instruct say of banner.png, in float32."""

import json
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

NAME, QUESTION, HERE = (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "Describe the shapes and colors in this image in detail.",
    Path(__file__).parent,
)

processor = AutoProcessor.from_pretrained(NAME, backend="pil")
model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
text = processor.apply_chat_template(chat, add_generation_prompt=True)
inputs = processor(text=text, images=[Image.open(HERE / "banner.png")], return_tensors="pt")
prompt = inputs["input_ids"].shape[1]
made = model.generate(**inputs, max_new_tokens=32, do_sample=False, output_logits=True, return_dict_in_generate=True)
tokens = made.sequences[0, prompt:].tolist()
logprobs = [round(logits[0].log_softmax(0)[token].item(), 4) for logits, token in zip(made.logits, tokens, strict=True)]
saved = {"question": QUESTION, "prompt_tokens": prompt, "tokens": tokens, "text": processor.decode(tokens)}
(HERE / "smolvlm-greedy.json").write_text(json.dumps(saved | {"logprobs": logprobs}) + "\n")
