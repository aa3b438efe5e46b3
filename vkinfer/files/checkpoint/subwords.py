"""An encoder's tokenizer as GGUF's `tokenizer.*` keys: WordPiece, Unigram, or RoBERTa's byte-level BPE."""

import base64

from gguf import GGUFWriter, TokenType

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.vocabulary import describe_vocabulary

_BERT_SPECIALS = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"


def describe_embedder_vocabulary(checkpoint: Checkpoint, writer: GGUFWriter) -> None:
    """The tokens, and those that the tokenizer puts before and after each text."""
    definition = checkpoint.json("tokenizer.json")
    if not definition and "vocab.txt" in checkpoint.files:
        definition = _from_word_list(checkpoint)
    model = definition.get("model", {})
    kind = model.get("type") or ("Unigram" if "unk_id" in model else "BPE" if "merges" in model else "WordPiece")
    if not definition or kind not in ("WordPiece", "Unigram"):
        describe_vocabulary(checkpoint, writer)
    else:
        (_describe_word_piece if kind == "WordPiece" else _describe_unigram)(checkpoint, definition, writer)
    if (ends := _ends(definition.get("post_processor"))) is None:
        writer.add_add_eos_token(bool(checkpoint.json("tokenizer_config.json").get("add_eos_token")))
        return
    for role, tokens in zip(("bos", "eos"), ends, strict=True):
        if len(tokens) > 1:
            raise VkinferError(f"{checkpoint.name} puts several tokens beside each text, so it cannot be converted.")
        writer.kv_data[0].pop(f"tokenizer.ggml.add_{role}_token", None)
        writer.add_bool(f"tokenizer.ggml.add_{role}_token", bool(tokens))
        for token in tokens:
            writer.kv_data[0].pop(f"tokenizer.ggml.{role}_token_id", None)
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
            if (kind, role) == ("WordPiece", "eos"):
                writer.add_sep_token_id(token)


def _ends(processor: Json | None) -> tuple[list[int], list[int]] | None:
    """The tokens before and after a text, if a post-processor adds any."""
    match processor:
        case {"type": "Sequence", "processors": steps}:
            return next(filter(None, map(_ends, steps)), None)
        case {"cls": [_, first], "sep": [_, last]}:
            return [first], [last]
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": specials}:
            text = next(index for index, piece in enumerate([*pieces, {"Sequence": 0}]) if "Sequence" in piece)
            before, after = (
                [token for piece in side for token in specials[piece["SpecialToken"]["id"]]["ids"]]
                for side in (pieces[:text], pieces[text + 1 :])
            )
            return before, after
    return None


def _from_word_list(checkpoint: Checkpoint) -> Json:
    """What tokenizer.json would hold in a checkpoint from before there was one."""
    words = checkpoint.require("vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    ids = {word: index for index, word in enumerate(words)}
    return {
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]"},
        "added_tokens": [{"id": ids[word], "content": word, "special": True} for word in _BERT_SPECIALS if word in ids],
        "normalizer": {"type": "BertNormalizer"},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"cls": ["[CLS]", ids["[CLS]"]], "sep": ["[SEP]", ids["[SEP]"]]},
    }


def _describe_word_piece(checkpoint: Checkpoint, definition: Json, writer: GGUFWriter) -> None:
    model, normalizer = definition["model"], definition["normalizer"] or {}
    steps = normalizer.get("type"), (definition["pre_tokenizer"] or {}).get("type")
    if steps != ("BertNormalizer", "BertPreTokenizer") or model.get("continuing_subword_prefix", "##") != "##":
        raise VkinferError(f"{checkpoint.name} splits text otherwise than BERT does, so it cannot be converted.")
    spelled = {id: text[2:] or text if text.startswith("##") else f"▁{text}" for text, id in model["vocab"].items()}
    _add_tokens(checkpoint, definition, spelled, model["vocab"][model["unk_token"]], "bert", writer)

    settings = checkpoint.json("tokenizer_config.json")  # which transformers puts above tokenizer.json
    lowercase = bool(settings.get("do_lower_case", normalizer.get("lowercase", True)))
    strip_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    flags = {
        "lowercase": lowercase or checkpoint.json("sentence_bert_config.json").get("do_lower_case"),
        "strip_accents": lowercase if strip_accents is None else strip_accents,
        "split_chinese": settings.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)),
    }
    for name, value in flags.items():
        writer.add_bool(f"tokenizer.ggml.normalizer.{name}", bool(value))


def _describe_unigram(checkpoint: Checkpoint, definition: Json, writer: GGUFWriter) -> None:
    pieces, adds_space, squeezes = definition["model"]["vocab"], True, False
    if definition["model"].get("byte_fallback"):
        raise VkinferError(f"{checkpoint.name} has a Unigram tokenizer with bytes, so it cannot be converted.")
    for step in (*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": table}:
                if table:
                    writer.add_precompiled_charsmap(base64.b64decode(table))
            case {"type": "WhitespaceSplit" | "Strip"} | {"pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
                squeezes = True
            case {"type": "Metaspace"}:
                adds_space = step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
            case _:
                raise VkinferError(f"tokenizer.json has a {step['type']} step, so it cannot be converted.")
    spelled = dict(enumerate(text for text, _ in pieces))
    size = _add_tokens(checkpoint, definition, spelled, definition["model"]["unk_id"], "t5", writer)
    writer.add_token_scores([float(score) for _, score in pieces] + [0.0] * (size - len(pieces)))
    writer.add_add_space_prefix(adds_space)
    writer.add_remove_extra_whitespaces(squeezes)


def _steps(definition: Json | None) -> list[Json]:
    if definition and definition["type"] == "Sequence":
        inner = definition.get("normalizers") or definition.get("pretokenizers") or []
        return [step for each in inner for step in _steps(each)]
    return [definition] if definition else []


def _add_tokens(
    checkpoint: Checkpoint, definition: Json, spelled: dict[int, str], unknown: int, model: str, writer: GGUFWriter
) -> int:
    """Writes a token for each row of the embedding, and returns their number."""
    tokens = {id: (text, TokenType.NORMAL) for id, text in spelled.items()}
    for entry in definition.get("added_tokens", []):
        tokens[entry["id"]] = entry["content"], TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED
    if not max(tokens) < (size := int(checkpoint.config["vocab_size"])) <= 2 * len(tokens):
        raise VkinferError(
            f"{checkpoint.name} has {len(tokens):,} tokens, but config.json says {size:,}. "
            "Check that the files come from one model."
        )
    rows = [tokens.get(id) or (f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre("default")
    writer.add_token_list([text for text, _ in rows])
    writer.add_token_types([type for _, type in rows])
    writer.add_unk_token_id(unknown)
    return size
