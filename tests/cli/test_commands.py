"""The small commands, and the program's own flags."""

import re
import tomllib
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from tests.files.mock_hub import mock_hub
from tests.files.samples import write_checkpoint, write_gguf, write_json
from tests.scripted import END
from vkinfer.cli.devices import describe
from vkinfer.cli.loading import KvType
from vkinfer.engine.defaults import default_sampling
from vkinfer.engine.machine import summarize
from vkinfer.files.gguf import read_gguf
from vkinfer.files.mixes import MIXES
from vkinfer.gpu.description import Description, Driver, Kind, Vendor
from vkinfer.measure import tune
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.sample import Sampling


def facts(outcome):
    assert outcome.code == 0
    return dict(re.split(r"  +", line.strip(), maxsplit=1) for line in outcome.out.splitlines())


def test_the_version_is_the_one_that_the_wheel_gets(vkinfer):
    root = Path(__file__).parents[2]
    source = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["tool"]["hatch"]["version"]["path"]
    [version] = re.findall(r'^VERSION = "(.+)"', (root / source).read_text("utf-8"), re.MULTILINE)
    assert vkinfer("--version").out == f"vkinfer {version}\n"


def test_help_agrees_with_the_engine(vkinfer):
    defaults = re.findall(r"or\s+else\s+([\d.]+)\]", vkinfer("run", "--help").out)
    flags = attrgetter("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
    assert tuple(map(float, defaults)) == flags(Sampling())
    assert ", ".join(MIXES) in " ".join(vkinfer("convert", "--help").out.split())
    assert list(KvType) == list(KV_FORMATS)


def test_the_shell_completes_commands(vkinfer, monkeypatch):
    for name, value in {"_VKINFER_COMPLETE": "complete_bash", "COMP_WORDS": "vkinfer pe", "COMP_CWORD": "1"}.items():
        monkeypatch.setenv(name, value)
    assert vkinfer().out.split() == ["perplexity"]


def test_the_shell_completes_short_names_beside_files(vkinfer, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("gpt-oss-mine.gguf").touch()
    for name, value in {
        "_VKINFER_COMPLETE": "complete_bash",
        "COMP_WORDS": "vkinfer run gpt-",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert vkinfer().out.split() == ["gpt-oss-20b", "gpt-oss-120b", "gpt-oss-mine.gguf"]


def test_pull_fetches_and_list_shows(vkinfer, hello, tmp_path, monkeypatch):
    monkeypatch.setattr("vkinfer.files.stock.dropped_models", dict)
    with mock_hub(tmp_path) as hub:
        hub.repositories["Qwen/Qwen3-4B-GGUF"] = {"m-Q8_0.gguf": hello.read_bytes(), "\x1b[2J.gguf": b"<html>"}
        empty = vkinfer("list")
        assert (empty.code, empty.out) == (0, "") and "no models on disk" in empty.err
        path = Path(vkinfer("pull", "qwen3-4b").out.rstrip("\n"))
        assert path.read_bytes() == hello.read_bytes()
        vkinfer("pull", "qwen3-4b:2J").assert_refused("web page")
        hub.unplug()
        _, odd, row = vkinfer("list", "--paths").out.splitlines()
    size = f"{path.stat().st_size / 1024:.1f}"
    assert row.split() == ["Qwen/Qwen3-4B-GGUF:Q8_0", size, "KiB", "qwen3-4b:Q8_0", str(path)]
    assert odd.startswith("Qwen/Qwen3-4B-GGUF:\\x1b[2J.gguf")
    assert re.search(r"^qwen3-4b +Qwen/Qwen3-4B-GGUF +4B +~2\.3 GiB$", vkinfer("list", "--catalog").out, re.MULTILINE)


def test_info_describes_a_model_without_opening_a_device(vkinfer, scripted, monkeypatch):
    monkeypatch.setattr("vkinfer.gpu.device.Device.__init__", None)
    shown = facts(vkinfer("info", scripted([b"a", END], name="[red]\x1b[2J\nname")))
    assert shown["name"] == "[red]\\x1b[2J name"
    assert (shown["architecture"], shown["width"], shown["vocabulary"]) == ("llama", "32", "288 tokens")
    assert shown["parameters"] == f"{2 * 288 * 32 + 7 * 32 * 32 + 3 * 32:,} at 32.00 bits each"
    assert shown["KV cache and state"] == "49.5 KiB in f16"  # three pages of 128 positions, at 128 bytes and an id each
    assert shown["chat template"] == shown["can be run"] == "yes"


def test_info_says_why_a_file_cannot_be_run(vkinfer, scripted, tmp_path):
    assert "'mamba' is not supported" in facts(vkinfer("info", scripted([b"a"], architecture="mamba")))["can be run"]
    assert "embedding_length" in facts(vkinfer("info", write_gguf(tmp_path / "partial.gguf")))["can be run"]


def test_convert_writes_the_type_asked_for(vkinfer, tmp_path):
    source, output = write_checkpoint(tmp_path / "checkpoint"), tmp_path / "out.gguf"
    vkinfer("convert", source, "-o", output, "--type", "q3").assert_refused("q3", "q8_0")
    outcome = vkinfer("convert", source, "-o", output, "--type", "q4_0")
    assert (outcome.code, outcome.out) == (0, "")
    assert read_gguf(output).tensors["blk.0.ffn_up.weight"].type.name == "Q4_0"


def test_convert_keeps_the_recommended_sampling(vkinfer, tmp_path):
    source, output = write_checkpoint(tmp_path / "checkpoint"), tmp_path / "out.gguf"
    recommended = {"temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": None, "repetition_penalty": 1.05}
    write_json(source / "generation_config.json", recommended)
    vkinfer("convert", source, "-o", output)
    assert default_sampling(read_gguf(output).metadata) == Sampling(0.6, 20, 1, repeat_penalty=1.05)


def test_devices_marks_one_default_and_heeds_the_switches(vkinfer, monkeypatch):
    monkeypatch.setenv("VKINFER_DISABLE", "coopmat,subgroups,int-dot,fp16,bf16")
    monkeypatch.setenv("VKINFER_QUIRKS", "amd-windows-f16-shuffle")
    out = vkinfer("devices").out
    assert out.startswith("0: ") and out.count("(default)") == 1
    assert "no optional capability" in out and "amd-windows-f16-shuffle" in out


def test_the_default_device_is_the_best_usable_one():
    gpu = Description("Card", Vendor.NVIDIA, Driver.NVIDIA, Kind.DISCRETE, index=1, memory=8 << 30)
    old, best = map(describe, summarize([replace(gpu, index=0, api_version=(1, 1)), gpu]))
    assert "unusable" in old and "default" not in old
    assert best.startswith("1: Card (default)") and "8.0 GiB" in best and "subgroups of 32, fp16" in best


def test_tune_prints_a_row_for_each_outcome_within_the_model_s_context(vkinfer, hello, monkeypatch):
    def outcomes(model, steps=((1, 0),), decodes=False):
        for tokens, _ in steps:
            yield tune.Outcome(tokens, model.ctx, "qkv", {"old": 0.003, "best": 0.002, "slow": 0.004}, ["bad"], "best")

    monkeypatch.setattr(tune, "tune", outcomes)
    _, row = vkinfer("tune", hello).out.splitlines()
    assert re.split(r"  +", row) == ["1 @ d256", "qkv", "3.000", "2.000", "1 of 4", "best"]
    _, *rows = vkinfer("tune", hello, "--parallel", 6).out.splitlines()
    assert [row.split()[0] for row in rows] == ["1", "4", "6"]
    vkinfer("tune", hello, "-c", 8).assert_refused("--ctx")
