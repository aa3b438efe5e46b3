"""Writes embedders.zip: tiny random checkpoints of each kind of embedder, each with what transformers makes of it.

It needs torch, transformers and sentencepiece. Give it a folder and a seed to write other ones there instead.
"""

import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers as hf
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

PROSE = (Path(__file__).parents[2] / "engine" / "prose.txt").read_text()
CORPUS = [*PROSE.splitlines(), "Crème brûlée, naïve café! 北京 yes no"]
QUERY = "What is Crème brûlée?"
TEXTS = [PROSE[:330], "", "A", "Crème  brûlée, NAÏVE cafe\u0301 ", "北京 😀 ﬁne", PROSE[400:470], PROSE[500:620]]
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}


def word_piece(folder, lowercase):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer.train_from_iterator(CORPUS, trainers.WordPieceTrainer(vocab_size=200, special_tokens=specials))
    return saved(hf.BertTokenizer(vocab=tokenizer.get_vocab(), do_lower_case=lowercase), folder)


def trained_pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    return model.getvalue()


def unigram(folder):
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FB01\t66 69\n65 301\tE9\n")
        rules.flush()
        data = trained_pieces(vocab_size=200, normalization_rule_tsv=rules.name, bos_id=0, pad_id=1, unk_id=3)
    model = sentencepiece_model_pb2.ModelProto.FromString(data)
    tokenizer = Tokenizer(models.Unigram([(piece.piece, piece.score) for piece in model.pieces], 3))
    tokenizer.normalizer = normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    return saved(hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles), folder)


def byte_level(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS + ["yes", "no"] * 50, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    return saved(hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>"), folder)


def saved(tokenizer, folder):
    tokenizer.save_pretrained(folder)
    return len(tokenizer), lambda *texts: tokenizer(*([text] for text in texts), return_tensors="pt")


def sentence_piece(folder):
    options = {"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    data = trained_pieces(vocab_size=420, model_type="bpe", byte_fallback=True, **options)
    (folder / "tokenizer.model").write_bytes(data)
    write_json(folder / "tokenizer_config.json", {"add_bos_token": True, "add_eos_token": True})
    model = sentencepiece.SentencePieceProcessor(model_proto=data)
    return len(model), lambda text: {"input_ids": torch.tensor([[1, *model.encode(text), 2]])}


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def randomized(model, folder):
    """With weights that make every part matter, and that halves hold exactly."""
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight") and "Gemma" not in type(model).__name__
        spread = 0.2 if weight.ndim == 1 else 0.5 if "embed" in name else 1.3 / weight.shape[1] ** 0.5
        weight.copy_(((torch.randn_like(weight) * spread + is_gain) * 64).round() / 64)
    model.half().save_pretrained(folder)
    return type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def embedder(folder, model, encode, pooling, dense=()):
    """`dense` has the outputs of each Dense module, and whether it has a bias and a tanh."""
    model, pick = randomized(model, folder), {"mean_tokens": slice(None), "cls_token": [0], "lasttoken": [-1]}[pooling]
    rows = torch.stack([model(**encode(text)).last_hidden_state[0, pick].mean(0) for text in TEXTS])
    write_json(
        folder / "1_Pooling" / "config.json", {f"pooling_mode_{pooling}": True, "pooling_mode_max_tokens": False}
    )
    paths = ["", "1_Pooling"]
    for outputs, usual in dense:
        layer, path = torch.nn.Linear(rows.shape[1], outputs, bias=usual), folder / f"{len(paths)}_Dense"
        settings = {"in_features": rows.shape[1], "out_features": outputs, "bias": usual}
        function = "torch.nn.modules.activation.Tanh" if usual else "torch.nn.modules.linear.Identity"
        write_json(path / "config.json", settings | {"activation_function": function})
        save_file(
            {f"linear.{name}": value.half() for name, value in layer.state_dict().items()}, path / "model.safetensors"
        )
        rows = (torch.tanh if usual else torch.clone)(layer.half().float()(rows))
        paths.append(path.name)
    modules = [{"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"} for path in paths]
    write_json(folder / "modules.json", modules)
    lengths = [encode(text)["input_ids"].shape[1] for text in TEXTS]
    np.savez(folder / "expected.npz", texts=TEXTS, lengths=lengths, rows=rows.numpy())


def reranker(folder, model, encode):
    model = randomized(model, folder)
    scores = [model(**encode(QUERY, text)).logits.item() for text in TEXTS]
    np.savez(folder / "expected.npz", query=QUERY, texts=TEXTS, scores=scores)


def make(root):
    def folder(name):
        (root / name).mkdir(parents=True)
        return root / name

    def sizes(tokenizer, positions=256):
        return SIZES | {"vocab_size": tokenizer[0], "max_position_embeddings": positions}

    tokenizer = word_piece(path := folder("bert"), lowercase=False)
    embedder(path, hf.BertModel(hf.BertConfig(**sizes(tokenizer))), tokenizer[1], "cls_token", [(40, True)])
    tokenizer = word_piece(path := folder("bert-reranker"), lowercase=True)
    reranker(path, hf.BertForSequenceClassification(hf.BertConfig(**sizes(tokenizer), num_labels=1)), tokenizer[1])
    tokenizer = unigram(path := folder("xlm-roberta"))
    config = hf.XLMRobertaConfig(**sizes(tokenizer, 258), type_vocab_size=1, num_labels=1, layer_norm_eps=1e-5)
    embedder(path, hf.XLMRobertaModel(config), tokenizer[1], "mean_tokens")
    tokenizer = unigram(path := folder("xlm-roberta-reranker"))
    reranker(path, hf.XLMRobertaForSequenceClassification(config), tokenizer[1])
    tokenizer = word_piece(path := folder("nomic-bert"), lowercase=True)
    embedder(path, hf.NomicBertModel(hf.NomicBertConfig(**sizes(tokenizer))), tokenizer[1], "mean_tokens")
    tokenizer = byte_level(path := folder("qwen3"))
    config = hf.Qwen3Config(**sizes(tokenizer), num_key_value_heads=1, head_dim=32)
    embedder(path, hf.Qwen3Model(config), tokenizer[1], "lasttoken")
    tokenizer = sentence_piece(path := folder("gemma"))
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6, "num_key_value_heads": 1}
    attention = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 24, "use_bidirectional_attention": True}
    config = hf.Gemma3TextConfig(**sizes(tokenizer) | shape | attention, bos_token_id=1, eos_token_id=2)
    embedder(path, hf.Gemma3TextModel(config), tokenizer[1], "mean_tokens", [(96, False), (32, False)])


with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
    torch.manual_seed(int(sys.argv[2]) if sys.argv[2:] else 0)
    make(Path(sys.argv[1] if sys.argv[1:] else temporary))
    if not sys.argv[1:]:
        shutil.make_archive(str(Path(__file__).with_name("embedders")), "zip", temporary)
