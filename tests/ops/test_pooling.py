import pytest

from tests.rig import error, open_rig
from vkinfer.measure.check import pooling


@pytest.mark.parametrize("case", pooling.CASES, ids=lambda case: case.name)
def test_an_encoder_s_own_kernels_agree_with_numpy(case):
    with open_rig() as rig:
        expectation = case.prepare(rig)
        rig.run(expectation.stages)
        in_halves = "GELU" in case.name and rig.capabilities.coopmat
        assert error(expectation.read(), expectation.expected) < (2e-3 if in_halves else 1e-5)
