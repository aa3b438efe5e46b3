"""`show` and `tokenize`, and how they and `info` read a model on the Hub without downloading it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.files.mock_hub import mock_hub
from tests.files.ollama_store import add_model
from tests.files.samples import random_weights, write_checkpoint
from tests.rig import best_device
from tests.scripted import CHATML, END

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


def described(outcome):
    """What `info` says, but for where the file is and how much memory is free just now."""
    assert outcome.code == 0, outcome.err
    return [re.split("  +", line) for line in outcome.out.splitlines() if not line.startswith(("file", "device"))]


def test_show_prints_the_licence_the_sampling_and_the_template(vkinfer, scripted):
    def recommend(writer):
        writer.add_license("other")
        writer.add_license_link("terms.txt\x1b[2J")
        writer.add_float32("general.sampling.temp", 0.6)

    model = scripted([b"a"], customize=recommend)
    out = vkinfer("show", model, terminal=True).out
    assert out.startswith("# Licence\nother\nterms.txt\\x1b[2J\n") and out.endswith(f"# Chat template\n{CHATML}\n")
    assert re.search("^temp +0.6 +recommended by the model\ntop-k +40 +vkinfer's default$", out, re.MULTILINE)
    assert vkinfer("show", model, "--template").out == f"{CHATML}\n"
    assert vkinfer("show", model, "--parameters").out.startswith("temp ")


def test_show_says_what_a_file_lacks(vkinfer, scripted):
    model = scripted([b"a"], template=None)
    assert vkinfer("show", model).out.count("The file has none.") == 2
    vkinfer("show", model, "--template").assert_refused("no chat template")


@pytest.mark.parametrize(
    ("card", "licence"), [("license: other\nlicense_name: mine", "other\nmine\n"), ("license: [", "")]
)
def test_a_conversion_has_the_licence_of_the_model_s_card(vkinfer, tmp_path, card, licence):
    (write_checkpoint(tmp_path / "model") / "README.md").write_text(f"---\n{card}\n---\n# A model\n")
    assert vkinfer("convert", tmp_path / "model", "-o", tmp_path / "out.gguf").code == 0
    assert vkinfer("show", tmp_path / "out.gguf", "--license").out == licence


def test_a_model_in_ollama_runs_and_shows_what_is_stored_beside_it(vkinfer, hello, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_model(tmp_path, "library/hello/1b", model=hello.read_bytes(), license=b"Be nice.", system=b"You are Mario.")
    assert vkinfer("run", "hello:1b", "Hi").out == "Hello there"
    assert vkinfer("show", "hello:1b", "--license").out == "Be nice.\n"
    assert vkinfer("show", "hello:1b").out.endswith("which vkinfer doesn't apply\nYou are Mario.\n")
    assert re.search(r"^hello:1b +[\d.]+ KiB +\(in Ollama\)$", vkinfer("list").out, re.MULTILINE)


def test_tokenize_lists_ids_and_pieces(vkinfer, scripted, tmp_path):
    model = scripted([b"a"], add_bos=True)  # a token is a byte, and its id is that byte
    assert vkinfer("tokenize", model, "a\né").out.split() == [
        "97",
        "'a'",
        "10",
        r"'\n'",
        "195",
        r"b'\xc3'",
        "169",
        r"b'\xa9'",
    ]
    assert json.loads(vkinfer("tokenize", model, "--ids", stdin=END).out) == list(END)
    assert json.loads(vkinfer("tokenize", model, "--ids", "--raw", stdin=END).out) == [256, 257]
    (path := tmp_path / "text").write_text("four\n")
    assert vkinfer("tokenize", model, "-f", path, "--count").out == "4\n"
    assert vkinfer("tokenize", model, "", "--ids").out == "[]\n"
    vkinfer("tokenize", model, "a", "-f", path).assert_refused("one text")


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt-oss", "gemma4-moe", "qwen35moe"])
def test_info_says_the_same_of_a_model_on_the_hub_as_of_its_file(vkinfer, hub, family):
    hub.repositories["owner/name"] = {"m-Q4_K_M.gguf": (path := DATA / f"{family}.gguf").read_bytes()}
    assert described(vkinfer("info", "owner/name", "-c", 64)) == described(vkinfer("info", path, "-c", 64))


def test_info_shows_each_devices_part_of_a_split_model(vkinfer):
    twice = ",".join([str(best_device().index)] * 2)
    outcome = vkinfer("info", DATA / "gemma3.gguf", "--device", twice, "--tensor-split", "2,1", "--max-memory", "200M")
    assert re.findall(r"with (.*) to use, for (.*)", outcome.out) == [
        ("200.0 MiB", "layers 1 to 4"),
        ("200.0 MiB", "layers 5 to 6"),
    ]
    assert outcome.out.count("KV cache and state") == 2 and outcome.out.endswith("yes\n")
    for command in (["tune", DATA / "gemma3.gguf"], ["kernels", DATA / "gemma3.gguf"], ["check"]):
        vkinfer(*command, "--device", twice).assert_refused("names several devices")


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_only_the_header_is_read_and_nothing_is_stored(vkinfer, hub, scripted, tmp_path, ignores_ranges):
    def enlarge(writer):
        writer.add_array("general.tags", [f"tag {number}" for number in range(100_000)])  # 1.7 MB
        writer.add_tensor("v.encoder.weight", np.zeros((9 << 10, 1 << 10), np.float32))

    path = scripted([b"a"], customize=enlarge)
    hub.repositories["owner/name"], hub.ignores_ranges = {"m-Q4_K_M.gguf": path.read_bytes()}, ignores_ranges
    outcome = vkinfer("info", "owner/name")
    assert "owner/name/m-Q4_K_M.gguf (37.7 MiB, not downloaded yet)" in outcome.out
    assert described(outcome) == described(vkinfer("info", path))
    assert ignores_ranges or hub.bytes_asked == 2 << 20
    assert vkinfer("show", "owner/name", "--template").out == f"{CHATML}\n"
    assert vkinfer("tokenize", "owner/name", "hi", "--count").out == "2\n"
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]


def test_the_header_of_every_shard_is_read(vkinfer, hub, scripted, tmp_path):
    scripted([b"a"], split_max_tensors=5)
    first, *_ = shards = sorted(tmp_path.glob("*-of-*.gguf"))
    hub.repositories["owner/name"] = {f"F32/{path.name}": path.read_bytes() for path in shards}
    assert len(shards) == 3 and described(vkinfer("info", "owner/name")) == described(vkinfer("info", first))


def test_a_checkpoint_is_described_as_it_would_be_converted(vkinfer, hub, tmp_path):
    weights = random_weights()
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    folder = write_checkpoint(tmp_path / "checkpoint", weights, tie_word_embeddings=True)
    hub.repositories["owner/name"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    before = vkinfer("info", "owner/name:Q4_K_M")
    assert "once it is converted" in before.out and not list(tmp_path.glob("hub/**/*.safetensors"))
    assert described(before) == described(vkinfer("info", vkinfer("pull", "owner/name:Q4_K_M").out.strip()))


@pytest.mark.parametrize(("length", "words"), [(0, "truncated"), (500, "truncated"), (-4, "truncated"), (None, "web")])
def test_a_bad_file_on_the_hub_is_refused(vkinfer, hub, hello, length, words):
    hub.repositories["owner/name"] = {"m.gguf": b"<html>" if length is None else hello.read_bytes()[:length]}
    vkinfer("info", "owner/name").assert_refused(words)
