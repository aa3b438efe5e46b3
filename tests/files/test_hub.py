from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.files.mock_hub import mock_hub
from tests.files.samples import write_checkpoint, write_gguf
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.catalog import catalog
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf
from vkinfer.files.hub import DEFAULT_MODEL, resolve
from vkinfer.files.repository import is_repository_name
from vkinfer.files.stock import models_on_disk

QUANTIZATIONS = ["m-BF16.gguf", "m-IQ4_XS.gguf", "m-Q4_K_M.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf", "model.f16.gguf"]
NOT_MODELS = ["README.md", "mmproj-Q8_0.gguf", "m.imatrix.gguf", "eagle3-m-Q8_0.gguf", "MTP/mtp-m-Q4_0.gguf"]
LARGE = bytes(range(256)) * (96 << 10)  # 24 MiB: the library reports after every 10


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.repositories["owner/name"] = named(QUANTIZATIONS + NOT_MODELS)
        yield hub


@pytest.fixture
def checkpoint(hub, tmp_path):
    files = contents(write_checkpoint(tmp_path / "checkpoint")) | named(["consolidated.safetensors", "weights.bin"])
    hub.repositories[DEFAULT_MODEL] = files
    return files


def named(files):
    return {file: file.encode() for file in files}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q6_k", "m-Q6_K.gguf"),
        (":F16", "model.f16.gguf"),
        (":m-IQ4_XS.gguf", "m-IQ4_XS.gguf"),
    ],
)
def test_downloads_only_the_chosen_file_and_only_once(hub, suffix, file):
    path = resolve(f"owner/name{suffix}")
    assert (path.read_text(), hub.downloads) == (file, [file])
    hub.requests.clear()
    assert (resolve(f"owner/name{suffix}"), hub.requests) == (path, [])


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_K", ".*"])
def test_an_absent_quantization_lists_the_models(quantization):
    with pytest.raises(VkinferError, match=r"has no .* quantization.*m-Q4_K_M\.gguf") as caught:
        resolve(f"owner/name:{quantization}")
    assert not any(file in str(caught.value) for file in NOT_MODELS)


def test_a_lone_model_is_chosen_and_a_projector_never(hub):
    hub.repositories = {"owner/lone": named(["odd.gguf", *NOT_MODELS]), "owner/projector": named(NOT_MODELS)}
    assert resolve("owner/lone").name == "odd.gguf"
    with pytest.raises(VkinferError, match="no GGUF model and no safetensors"):
        resolve("owner/projector")


def test_shards_arrive_together_and_a_missing_one_is_fetched_again(hub, tmp_path):
    (tmp_path / "split").mkdir()
    write_gguf(tmp_path / "split" / "m.gguf", split_max_tensors=1)
    hub.repositories["owner/split"] = {f"Q8_0/{name}": data for name, data in contents(tmp_path / "split").items()}
    first = resolve("owner/split:Q8_0")
    first.with_name("m-00003-of-00003.gguf").unlink()
    assert len(read_gguf(resolve("owner/split:Q8_0")).tensors) == 3


def test_a_broken_download_resumes_and_reports_progress(hub):
    hub.repositories["owner/large"] = {"m.gguf": LARGE}
    hub.drop_once.add("m.gguf")
    reports = []
    assert resolve("owner/large", lambda *report: reports.append(report)).read_bytes() == LARGE
    assert hub.downloads == ["m.gguf", ("m.gguf", constants.DOWNLOAD_CHUNK_SIZE)]
    assert len(reports) > 1 and reports == sorted(set(reports))
    assert reports[-1] == ("Downloading m.gguf", len(LARGE), len(LARGE))


def stop_halfway(hub):
    def interrupt(task, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    hub.repositories["owner/large"] = {"m.gguf": LARGE}
    with pytest.raises(KeyboardInterrupt):
        resolve("owner/large", interrupt)


def test_an_interrupted_download_is_not_taken_for_the_model(hub):
    stop_halfway(hub)
    hub.unplug()
    assert [model.name for model in models_on_disk() if "/" in model.name] == []
    with pytest.raises(VkinferError, match="Cannot reach"):
        resolve("owner/large")


def test_the_next_run_goes_on_with_an_interrupted_download(hub):
    stop_halfway(hub)
    reports = []
    assert resolve("owner/large", lambda *report: reports.append(report)).read_bytes() == LARGE
    assert hub.downloads == ["m.gguf", ("m.gguf", constants.DOWNLOAD_CHUNK_SIZE)]
    assert reports[0][1] > constants.DOWNLOAD_CHUNK_SIZE


def test_a_partial_download_that_was_damaged_is_discarded(hub, tmp_path):
    stop_halfway(hub)
    [partial] = tmp_path.rglob("*.incomplete")
    partial.write_bytes(bytes(1000))
    assert resolve("owner/large").read_bytes() == LARGE


def test_an_update_fetches_only_a_file_that_changed(hub):
    resolve("owner/name:Q6_K")
    hub.repositories["owner/name"]["README.md"] = b"Edited"
    assert resolve("owner/name", update=True).read_text() == "m-Q6_K.gguf"
    assert hub.downloads == ["m-Q6_K.gguf"]
    hub.repositories["owner/name"]["m-Q6_K.gguf"] = b"Mended"
    assert resolve("owner/name").read_text() == "m-Q6_K.gguf"
    assert resolve("owner/name", update=True).read_text() == resolve("owner/name").read_text() == "Mended"
    hub.unplug()
    with pytest.warns(VkinferWarning, match="may not be the latest"):
        assert resolve("owner/name", update=True).read_text() == "Mended"


def test_each_model_on_disk_is_listed_under_a_name_that_loads_it(hub, checkpoint):
    files = [*QUANTIZATIONS, "other/m-Q6_K.gguf", "odd.gguf", "m-UD-Q4_K_XL.gguf"]
    hub.repositories["owner/name"] = named(files)
    paths = {resolve(None), *(resolve(f"owner/name:{file}") for file in files)}
    hub.unplug()
    listed = {model.name: model for model in models_on_disk() if "/" in model.name}
    assert {model.path for model in listed.values()} == paths and len(paths) == len(files) + 1
    assert all(
        resolve(name) == model.path and model.size == model.path.stat().st_size for name, model in listed.items()
    )
    assert {"owner/name:IQ4_XS", "owner/name:Q6_K_L", f"{DEFAULT_MODEL}:Q8_0"} < listed.keys()


@pytest.mark.parametrize(
    ("link", "file"),
    [
        ("hf.co/owner/name:Q6_K", "m-Q6_K.gguf"),
        ("https://huggingface.co/owner/name/", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/name/resolve/main/m-BF16.gguf?download=true", "m-BF16.gguf"),
    ],
)
def test_a_link_to_a_repository_or_a_file(link, file):
    assert resolve(link).name == file


def test_gated_absent_and_offline_are_told_apart(hub, monkeypatch):
    hub.gated.add("owner/name")
    with pytest.raises(VkinferError, match=r"is gated.*HF_TOKEN"):
        resolve("owner/name")
    with pytest.raises(VkinferError, match="no such repository"):
        resolve("owner/typo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(VkinferError, match="HF_HUB_OFFLINE is set"):
        resolve("owner/name")


@pytest.mark.parametrize(
    "model",
    ["typo.gguf", "absent/typo.gguf", "folder/typo", "./absent/typo", "/absent/typo", "a/b/c", r"C:\typo", "", "a\0"],
)
def test_a_mistyped_path_never_goes_to_the_hub(hub, model):
    Path("folder").mkdir()
    with pytest.raises(VkinferError, match="no such file"):
        resolve(model)
    assert hub.requests == []


def test_a_file_wins_over_a_repository_of_the_same_name():
    Path("owner").mkdir()
    Path("owner/name").touch()
    assert resolve("owner/name") == resolve(Path("owner/name")) == Path("owner/name")


def test_catalog_names(hub):
    assert all(map(is_repository_name, catalog().values()))
    hub.repositories[catalog()["llama3.2-1b"]] = named(QUANTIZATIONS)
    assert resolve("Llama3.2-1B:Q6_K").name == "m-Q6_K.gguf"
    with pytest.raises(VkinferError, match=r"no such file or catalog name.*llama3\.2-1b"):
        resolve("lama3.2:1b")


def test_a_file_dropped_in_the_models_folder(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.setattr("vkinfer.files.catalog.MODELS", tmp_path / "models")
    path = write_gguf(tmp_path / "models" / "mine-1.5b.gguf")
    assert resolve("mine-1.5b") == resolve("mine-1.5b.gguf") == path


def test_the_default_model_is_converted_once(hub, checkpoint, tmp_path):
    path = resolve(None)
    assert path.is_relative_to(tmp_path / "cache")
    assert read_gguf(path).tensors["token_embd.weight"].type.name == "Q8_0"
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "tokenizer.model"]
    hub.requests.clear()
    assert (resolve("smollm2-135m", lambda *report: pytest.fail("converted again")), hub.requests) == (path, [])


def test_a_cached_checkpoint_converts_without_a_network(hub, checkpoint):
    path = resolve(None)
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    hub.unplug()
    assert resolve(None).read_bytes() == whole
    assert read_gguf(resolve(f"{DEFAULT_MODEL}:F16")).tensors["token_embd.weight"].type.name == "F16"


def test_a_cache_that_cannot_be_written_costs_only_time(checkpoint, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(VkinferWarning, match="cannot be written"):
        assert "token_embd.weight" in read_gguf(resolve(None)).tensors


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub, checkpoint):
    checkpoint["config.json"] = b'{"model_type": "t5"}'
    with pytest.raises(VkinferError, match="'t5' model"):
        convert(DEFAULT_MODEL, Path("out.gguf"), "f16")
    assert hub.downloads == ["config.json"]
