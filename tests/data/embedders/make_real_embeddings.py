"""Writes real-embeddings.npz: what transformers gives for two real embedders and a real reranker.

It needs torch and transformers, which vkinfer doesn't.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "",
    "Crème brûlée, naïve café, Ångström, São Paulo, İstanbul, cre\u0300me",
    "北京是中国的首都。東京は日本の首都です。서울은 한국의 수도이다.",
    " \t\n",
    "Emoji 😀, a [MASK] and a [SEP], zero\u200bwidth, and Привет",
    "Berlin is well known for its museums.",
    "About three and a half million.",
    " ".join(f"In {year} the city counted {year * 1733 % 9973} more people." for year in range(1990, 2010)),
]

results = {"query": QUERY, "texts": TEXTS}
with torch.no_grad():
    for name in ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"):
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
        rows = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
        results[name.partition("/")[2]] = torch.nn.functional.normalize(torch.stack(rows)).numpy()
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSequenceClassification.from_pretrained(name)
    pairs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    results["scores"] = model(**pairs).logits[:, 0].numpy()
np.savez_compressed(Path(__file__).with_name("real-embeddings.npz"), **results)
