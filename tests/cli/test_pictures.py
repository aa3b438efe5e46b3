"""`run --image`, `/image` and saved chats."""

import json
import shutil

import pytest

from tests.pictures.models import DATA, file_of, recorded
from vkinfer.cli.chat.conversation import Conversation, Question, Turn
from vkinfer.cli.chat.saved import load_chat, save_chat
from vkinfer.engine.model import Model
from vkinfer.pictures.picture import Picture

MODEL, FLAGS = DATA / "qwen3vl.gguf", ("-n", 2, "--temp", 0, "--ignore-eos", "--device", 0)


@pytest.fixture
def files(tmp_path):
    paths = tmp_path / "first.png", tmp_path / "second.jpg"
    for path, pixels, format in zip(paths, recorded("qwen3vl"), ("PNG", "JPEG"), strict=False):
        path.write_bytes(file_of(pixels, format))
    return paths


@pytest.fixture
def grids(monkeypatch):
    """For each prompt, the rows and columns of its views."""
    seen, original = [], Model.generation

    def generation(*arguments):
        made = original(*arguments)
        seen.append([(span.view.rows, span.view.columns) for span in made.task.pictures])
        return made

    monkeypatch.setattr(Model, "generation", generation)
    return seen


def test_run_puts_the_pictures_before_the_question(vkinfer, files, prompts, grids):
    outcome = vkinfer("run", MODEL, "Which?", "--image", files[1], "--image", files[0], *FLAGS)
    assert outcome.code == 0, outcome.err
    assert grids == [[(11, 7), (7, 12)]] and "<|vision_end|>Which?" in prompts[0].text


def test_a_batch_takes_pictures_as_data_and_never_by_name(vkinfer, files, grids):
    url = Picture.read(files[0]).data_url()
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    records = [{"prompt": "a", "images": [url]}, {"messages": [{"role": "user", "content": parts}]}]
    lines = "\n".join(map(json.dumps, [*records, {"prompt": "a", "images": [str(files[0])]}]))
    outcome = vkinfer("run", MODEL, "--batch", "-", "--parallel", 1, *FLAGS, stdin=lines.encode())
    assert grids[-2:] == [[(7, 12)]] * 2 and "takes no path" in outcome.out.splitlines()[2]


def test_refusals(vkinfer, files, tmp_path):
    vkinfer("run", MODEL, "a", "--image", tmp_path / "none.png").assert_refused("none.png", "No such file")
    vkinfer("run", MODEL, "a", "--image", MODEL).assert_refused("not a JPEG")
    vkinfer("run", MODEL, "a", "--image", files[0], "--raw").assert_refused("--raw")
    vkinfer("run", MODEL, "a", "--image", files[0], "--no-mmproj").assert_refused("--no-mmproj")
    alone = shutil.copy(MODEL, tmp_path)
    vkinfer("run", alone, "a", "--image", files[0]).assert_refused("reads only text", "--mmproj")
    vkinfer("run", alone, "a", "--mmproj", tmp_path / "none.gguf").assert_refused("none.gguf")


def test_a_chat_s_pictures_are_undone_saved_and_loaded(vkinfer, files, tmp_path, grids, prompts):
    saved = tmp_path / "chat.json"
    typed = f"a\n/image {files[1]}\n/undo\n/image {files[0]}\nb\nc\n/save {saved}\n"
    outcome = vkinfer("chat", MODEL, "--commands", *FLAGS, stdin=typed.encode())
    assert outcome.code == 0, outcome.err
    assert grids == [[], [(7, 12)], [(7, 12)]] and "<|image_pad|>" not in prompts[2].new
    assert json.loads(saved.read_text())["version"] == 2

    data = files[0].read_bytes()
    files[0].unlink()
    assert vkinfer("chat", MODEL, "--commands", *FLAGS, stdin=f"/load {saved}\nd\n".encode()).code == 0
    assert grids[-1] == [(7, 12)] and load_chat(saved).turns[1].question.pictures[0].data == data


def test_a_model_without_a_projector_refuses_a_picture_and_goes_on(vkinfer, files, hello):
    outcome = vkinfer("chat", hello, "--commands", stdin=f"/image {files[0]}\na\n".encode())
    assert (outcome.code, outcome.out) == (1, "Hello there\n") and "reads only text" in outcome.err


def test_a_chat_of_large_photos_is_saved(tmp_path):
    photo = Picture(file_of(recorded("qwen3vl").first, "JPEG") + bytes(14 << 20))
    conversation = Conversation("", [Turn(Question("é", (), (photo,)), "b")])
    save_chat(conversation, tmp_path / "chat.json", lambda stored: False)
    assert load_chat(tmp_path / "chat.json") == conversation
