import pytest

from tests.rig import error, open_rig
from vkinfer.measure.check import rotations


@pytest.mark.parametrize("case", rotations.CASES, ids=lambda case: case.name)
def test_the_rotation_is_a_product_with_sylvester_s_matrix(case):
    with open_rig() as rig:
        expectation = case.prepare(rig)
        rig.run(expectation.stages)
        assert error(expectation.read(), expectation.expected) < 1e-5
