import json

import numpy as np
import pytest

from tests.embedders import Tiny, distance, unit
from tests.scripted import END

NEAR = 5e-3


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny("bert", tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def path(tiny):
    return tiny.gguf()


def test_arguments_give_json(vkinfer, tiny, path):
    outcome = vkinfer("embed", path, *tiny.texts[1:4], "--dimensions", 8)
    assert outcome.code == 0 and distance(json.loads(outcome.out), unit(tiny.unit_rows[1:4, :8])) < NEAR


def test_each_line_of_a_file_gives_a_row(vkinfer, tiny, path, tmp_path):
    (lines := tmp_path / "lines.txt").write_bytes("\r\n".join(tiny.texts[1:5] * 40).encode() + b"\r\n")
    outcome = vkinfer("embed", path, "-f", lines, "-o", output := tmp_path / "rows.npy")
    assert (outcome.code, outcome.out) == (0, "") and np.load(output).dtype == np.float32
    assert distance(np.load(output), np.tile(tiny.unit_rows[1:5], (40, 1))) < NEAR
    vkinfer("embed", path, "a", "-o", output).assert_refused("exists", "--force")
    vkinfer("embed", path, "a " * 300, "-o", output, "--force").assert_refused("302 tokens", "256", "--truncate")
    assert len(np.load(output)) == 160 and {file.name for file in tmp_path.iterdir()} == {"lines.txt", "rows.npy"}


def test_standard_input_is_read_and_may_be_empty(vkinfer, path, tmp_path):
    vkinfer(
        "embed", path, "--truncate", "-o", output := tmp_path / "rows.json", stdin=b"a " * 300 + b"\n" + b"a " * 254
    )
    cut, whole = json.loads(output.read_text())
    assert cut == pytest.approx(whole, abs=1e-5)
    assert json.loads(vkinfer("embed", path).out) == []


def test_bad_input_is_refused(vkinfer, path, scripted, tmp_path):
    vkinfer("embed", path, stdin=b"a\n\xff\n").assert_refused("Line 2", "UTF-8")
    vkinfer("embed", path, "a", "-f", path).assert_refused("one way")
    vkinfer("embed", path, "-f", tmp_path / "absent").assert_refused("absent")
    vkinfer("embed", path, "a", "-o", tmp_path / "rows.csv").assert_refused(".npy or .json")
    vkinfer("embed", scripted([b"a", END]), "a").assert_refused("generates text")


def test_other_commands_say_what_the_model_is(vkinfer, path):
    vkinfer("run", path, "Hi").assert_refused("embedding model", "vkinfer embed")
    vkinfer("chat", path, stdin=b"Hi\n").assert_refused("embedding model")
    assert vkinfer("info", path).out.split()[-4:] == ["can", "be", "run", "yes"]
    assert vkinfer("tokenize", path, "a a", "--count").out == "2\n"
