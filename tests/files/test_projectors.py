"""Finding a model's projector, and converting one."""

import gzip
import json
import re

import gguf
import pytest

from tests.files.mock_hub import mock_hub
from tests.files.ollama_store import add_model
from tests.files.recorded import summary, write_checkpoint
from tests.files.samples import sentencepiece_model
from tests.pictures.models import DATA
from vkinfer.errors import VkinferWarning
from vkinfer.files.convert import convert
from vkinfer.files.hub import resolve
from vkinfer.files.ollama import ollama_models
from vkinfer.files.projectors import choose_projectors, download_projector, projectors_on_disk
from vkinfer.files.removal import plan_removal
from vkinfer.progress import silent

RECORDS = json.loads(gzip.decompress((DATA / "conversions.json.gz").read_bytes()))


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "m-4b-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "other-Q8_0.gguf"], "mmproj-model-f16.gguf"),
        (["mmproj-M-4B-Q8_0.gguf", "mmproj-m-8b-f16.gguf", "mmproj-f16.gguf"], "mmproj-M-4B-Q8_0.gguf"),
        (["m-4b.mmproj-f16.gguf", "mmproj-m-8b-f16.gguf", "m-8b-Q8_0.gguf"], "m-4b.mmproj-f16.gguf"),
        (["mmproj-renamed-f16.gguf"], "mmproj-renamed-f16.gguf"),
        (["mmproj-m-8b-f16.gguf", "m-8b-Q8_0.gguf"], None),
        (["mmproj.txt"], None),
    ],
)
def test_a_projector_is_chosen_by_its_name(others, chosen):
    model = "m-4b-UD-Q4_K_XL.gguf"
    assert next(iter(choose_projectors(model, [model, *others])), None) == chosen


def test_it_comes_from_the_model_s_repository_once_and_goes_with_the_model(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["o/n"] = {"Q4_K_M/m-Q4_K_M.gguf": b"model", "mmproj-F16.gguf": b"16", "mmproj-F32.gguf": b"32"}
        model = resolve("o/n")
        assert projectors_on_disk(model) == [] and download_projector(model, "mistral3", silent) is None
        projector = download_projector(model, "gemma3", silent)
        assert projector.read_bytes() == b"16" and projectors_on_disk(resolve("o/n")) == [projector]
        plan_removal("o/n").execute()
        assert not projector.exists()


def test_ollama_s_is_among_the_model_s_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_model(tmp_path, "library/seeing/latest", model=b"model", projector=b"projector")
    add_model(tmp_path, "library/blind/latest", model=b"other")
    found = {model.name: projectors_on_disk(model.file()) for model in ollama_models()}
    assert found["blind:latest"] == [] and found["seeing:latest"][0].read_bytes() == b"projector"


def write(name, folder):
    larger = re.sub(r"\b288\b", "300", json.dumps(RECORDS[name]["checkpoint"]))  # the vocabulary
    write_checkpoint(folder, **json.loads(larger))
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    (folder / "preprocessor_config.json").write_text(json.dumps(RECORDS[name]["processor"]))


@pytest.mark.parametrize("name", RECORDS)
def test_a_conversion_writes_the_projector_that_llama_cpp_s_converter_gave(name, tmp_path):
    write(name, tmp_path)
    convert(str(tmp_path), tmp_path / "m.gguf", "q8_0")
    (projector,) = projectors_on_disk(tmp_path / "m.gguf")
    ours, expected = summary(gguf.GGUFReader(projector)), RECORDS[name]
    assert ours["tensors"].keys() == expected["tensors"].keys()
    for tensor, (_, shape, product) in expected["tensors"].items():
        assert ours["tensors"][tensor][1:] == [shape, pytest.approx(product, abs=2e-4)], tensor
    assert {key: ours["keys"].get(key) for key in expected["keys"]} == expected["keys"]


def test_another_projector_is_not_replaced_without_force(tmp_path):
    write("smolvlm", tmp_path)
    (tmp_path / "mmproj-m.gguf").write_text("mine")
    with pytest.warns(VkinferWarning, match="mmproj-m.gguf exists"):
        convert(str(tmp_path), tmp_path / "m.gguf", "q8_0")
    assert (tmp_path / "mmproj-m.gguf").read_text() == "mine"
