import pytest

from tests.rig import error, open_rig
from vkinfer.measure.check import pictures


@pytest.mark.parametrize("case", pictures.CASES, ids=lambda case: case.name)
def test_a_tower_s_kernels_agree_with_numpy(case):
    with open_rig() as rig:
        expectation = case.prepare(rig)
        rig.run(expectation.stages)
        assert error(expectation.read(), expectation.expected) < 1e-5 + expectation.rounding
