import math
import statistics

import pytest

from tests.scripted import VOCABULARY

MARGIN = 3.0
MISS = math.log(math.exp(MARGIN) + VOCABULARY - 1)
HIT = MISS - MARGIN


@pytest.mark.parametrize(
    ("add_bos", "flags", "losses"),
    [
        # Chunks of 8, each scored on its last three tokens. The model expects "b" after "a", and otherwise "a".
        (False, [], [HIT, HIT, HIT, MISS, MISS, HIT]),
        (False, ["--chunks", 1], [HIT, HIT, HIT]),
        (True, [], [MISS, HIT, HIT, MISS, MISS, MISS]),  # BOS moves the text along by one
    ],
)
def test_the_second_half_of_each_whole_chunk_is_scored(vkinfer, scripted, tmp_path, add_bos, flags, losses):
    model = scripted([b"a", b"b"], margin=MARGIN, add_bos=add_bos)
    (tmp_path / "text").write_text("xxxxxaba" + "xxxxxxxa" + "xxx")
    out = vkinfer("perplexity", model, "-f", tmp_path / "text", "-c", 8, *flags).out
    figures = dict(line.split(": ") for line in out.splitlines())
    expected = math.exp(statistics.mean(losses))
    assert float(out.split()[-1]) == pytest.approx(expected, rel=2e-3)
    error = expected * statistics.stdev(losses) / math.sqrt(len(losses))
    assert float(figures["standard error"]) == pytest.approx(error, rel=2e-3, abs=1e-3)
    assert int(figures["scored tokens"]) == len(losses)


def test_too_little_text_or_context_is_refused(vkinfer, hello, tmp_path):
    (tmp_path / "text").write_text("short")
    vkinfer("perplexity", hello, "-f", tmp_path / "text", "-c", 8).assert_refused("has 5 tokens", "takes 8")
    vkinfer("perplexity", hello, "-f", tmp_path / "text", "-c", 2).assert_refused("at least 5")
