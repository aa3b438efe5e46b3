"""A checkpoint's tokenizer as GGUF's `tokenizer.*` keys: tokens, merges or scores, special tokens, chat template."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import GGUFWriter, TokenType
from sentencepiece import SentencePieceProcessor

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.pretokenizer import adds_space_prefix, pretokenizer_name, refuse_normalizers
from vkinfer.files.checkpoint.reader import Checkpoint, Json


@dataclass(frozen=True)
class _Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0.0  # SentencePiece joins first the neighbours whose union scores highest


def describe_vocabulary(checkpoint: Checkpoint, writer: GGUFWriter) -> None:
    definition, settings = checkpoint.json("tokenizer.json"), checkpoint.json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # an older checkpoint, which names its special tokens in another file
        settings |= checkpoint.json("special_tokens_map.json")
    if definition and definition["model"].get("type", "BPE") != "BPE":
        raise VkinferError(f"{checkpoint.name} has a {definition['model']['type']} tokenizer. Only BPE is converted.")
    byte_level = bool(definition) and not definition["model"].get("byte_fallback")
    refuse_normalizers(definition.get("normalizer"), byte_level)
    space_prefix = not definition or adds_space_prefix(definition)

    if byte_level:
        tokens = {id: _Token(text) for text, id in definition["model"]["vocab"].items()}
    elif definition and not checkpoint.find("tokenizer.model"):
        tokens = _score_by_merges(definition["model"])
    else:
        model = _read_sentencepiece(checkpoint.require("tokenizer.model"))
        tokens, space_prefix = _pieces(model), space_prefix and model.Normalize("a") != "a"
    _mark_added_tokens(tokens, definition, settings, checkpoint.json("added_tokens.json"))
    if not byte_level:  # Gemma's runs of spaces, which are looked for in the text as it is typed
        runs = {id: token for id, token in tokens.items() if token.type == TokenType.USER_DEFINED}
        tokens |= {id: replace(token, text=token.text.replace("▁", " ")) for id, token in runs.items()}

    # The embedding often has spare rows, to make its height a round number. GGUF wants a token for each.
    size = checkpoint.config["vocab_size"]
    if size > 2 * len(tokens) or any(id >= size and token.type == TokenType.NORMAL for id, token in tokens.items()):
        raise VkinferError(
            f"{checkpoint.name} has {len(tokens):,} tokens, but config.json says {size:,}. "
            "Check that the files come from one model."
        )
    rows = [tokens.get(id) or _Token(f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]

    writer.add_tokenizer_model("gpt2" if byte_level else "llama")
    writer.add_tokenizer_pre(pretokenizer_name(definition["pre_tokenizer"]) if byte_level else "default")
    writer.add_token_list([token.text for token in rows])
    writer.add_token_types([token.type for token in rows])
    if byte_level:
        writer.add_token_merges([" ".join(pair) for pair in _merges(definition["model"])])
    else:
        writer.add_token_scores([token.score for token in rows])
        writer.add_add_space_prefix(space_prefix and settings.get("add_prefix_space") is not False)

    _describe_special_tokens(checkpoint, settings, [token.text for token in rows], writer)
    writer.add_add_bos_token(bool(settings.get("add_bos_token", not definition or _adds_bos(definition))))
    template = checkpoint.find("chat_template.jinja")
    writer.add_chat_template(template.read_text("utf-8-sig") if template else settings.get("chat_template") or "")


def _read_sentencepiece(path: Path) -> SentencePieceProcessor:
    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError as error:
        raise VkinferError(f"{path} is not a SentencePiece model. Download it again.") from error
    if model.Normalize("Aﬁ").removeprefix("▁") != "Aﬁ":  # Unicode normalization would split the ligature
        raise VkinferError(f"{path} normalizes text, which a GGUF cannot describe, so it cannot be converted.")
    with suppress(RuntimeError):  # the library doesn't tell a model's type, but only a unigram one ranks encodings
        if model.NBestEncodeAsIds("a", 2):
            raise VkinferError(f"{path} is a Unigram tokenizer. Only BPE is converted.")
    return model


def _pieces(model: SentencePieceProcessor) -> dict[int, _Token]:
    tests = {
        TokenType.UNKNOWN: model.IsUnknown,
        TokenType.CONTROL: model.IsControl,
        TokenType.UNUSED: model.IsUnused,
        TokenType.BYTE: model.IsByte,
    }
    tokens = {}
    for id in range(model.GetPieceSize()):
        type = next((type for type, test in tests.items() if test(id)), TokenType.NORMAL)
        tokens[id] = _Token(model.IdToPiece(id), type, model.GetScore(id))
    return tokens


def _score_by_merges(model: Json) -> dict[int, _Token]:
    """A SentencePiece vocabulary that survives only in tokenizer.json. Scores follow from the order of its merges."""
    scores: dict[str, float] = {}
    for rank, pair in enumerate(_merges(model)):
        scores.setdefault("".join(pair), -float(rank))
    tokens = {}
    for text, id in model["vocab"].items():
        type = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        tokens[id] = _Token(text, TokenType.UNKNOWN if text == model.get("unk_token") else type, scores.get(text, 0.0))
    return tokens


def _merges(model: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]


def _mark_added_tokens(tokens: dict[int, _Token], definition: Json, settings: Json, listed: Json) -> None:
    """Added tokens are matched whole, before any splitting. Those marked special are control tokens.

    `listed` is added_tokens.json, which older checkpoints have. It doesn't say which are special.
    """
    named = [value for key, value in settings.items() if key.endswith("_token")]
    special = [_spelling(token) for token in (*named, *(settings.get("additional_special_tokens") or ()))]
    new = {id: text for text, id in listed.items() if id not in tokens}
    added: dict[int, Json] = {id: {"content": text, "special": text in special} for id, text in new.items()}
    added |= {int(id): entry for id, entry in settings.get("added_tokens_decoder", {}).items()}
    added |= {entry["id"]: entry for entry in definition.get("added_tokens", [])}
    for id, entry in added.items():
        if id not in tokens or tokens[id].type != TokenType.UNKNOWN:
            tokens[id] = _Token(entry["content"], TokenType.CONTROL if entry.get("special") else TokenType.USER_DEFINED)


def _describe_special_tokens(checkpoint: Checkpoint, settings: Json, texts: list[str], writer: GGUFWriter) -> None:
    ids_by_text = {text: id for id, text in enumerate(texts)}
    configs = checkpoint.json("generation_config.json"), checkpoint.config

    def ids(role: str) -> list[int]:
        """The tokenizer's own token for the role, which chat templates refer to, then any others in the configs."""
        found = [ids_by_text.get(_spelling(settings.get(f"{role}_token")))]
        for config in configs:
            listed = config.get(f"{role}_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return [id for id in dict.fromkeys(found) if id is not None and 0 <= id < len(texts)]

    keys = {
        "bos": [writer.add_bos_token_id],
        "eos": [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id],
        "unk": [writer.add_unk_token_id],
        "pad": [writer.add_pad_token_id],
    }
    for role, setters in keys.items():
        for add, id in zip(setters, ids(role), strict=False):
            add(id)
    if len(ids("eos")) > len(keys["eos"]):
        writer.add_array("tokenizer.ggml.eos_token_ids", ids("eos"))  # Ollama's key: llama.cpp has only those three
    if suppressed := [id for config in configs for id in config.get("suppress_tokens") or () if 0 <= id < len(texts)]:
        writer.add_array("tokenizer.ggml.suppress_tokens", sorted(set(suppressed)))


def _spelling(token: Json | str | None) -> str:
    return str(token["content"] if isinstance(token, dict) else token or "")


def _adds_bos(definition: Json) -> bool:
    processor = definition.get("post_processor") or {}
    steps = processor.get("processors", [processor])
    return any(step.get("type") == "TemplateProcessing" and "SpecialToken" in step["single"][0] for step in steps)
