"""What is asked of a driver when a device is opened and a pipeline is made."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.gpu.affine import SOURCE
from vkinfer.gpu.kernel import Kernel
from vkinfer.gpu.physical import choose_queue_family
from vkinfer.gpu.slang import spirv
from vkinfer.gpu.subnormals import preserving_subnormals

GRAPHICS, COMPUTE, TRANSFER = 7, 6, 4


@pytest.mark.parametrize(
    ("families", "chosen"),
    [
        ([(GRAPHICS, 64), (COMPUTE, 64), (TRANSFER, 64)], 1),
        ([(GRAPHICS, 36), (TRANSFER, 36), (COMPUTE, 36)], 2),
        ([(GRAPHICS, 36), (COMPUTE, 0)], 0),
        ([(GRAPHICS, 64)] * 4, 0),
        ([(TRANSFER, 64), (COMPUTE, 64)], 1),
    ],
)
def test_a_queue_without_graphics_is_preferred(families, chosen):
    offered = [SimpleNamespace(queueFlags=flags, timestampValidBits=bits) for flags, bits in families]
    assert choose_queue_family(offered) == chosen


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs SPIRV-Tools")
@pytest.mark.parametrize("widths", [(), (16,), (16, 64)])
def test_a_kernel_declares_that_it_keeps_subnormals(widths):
    code = preserving_subnormals(spirv(Kernel(SOURCE, (("FACTOR", 3),)), ""), widths)
    subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=code, check=True)
    lines = subprocess.run(["spirv-dis", "-"], input=code, capture_output=True).stdout.decode().splitlines()
    modes = [line.split()[1:] for line in lines if "OpExecutionMode" in line and "Denorm" in line]
    assert modes == [["%main", "DenormPreserve", str(width)] for width in widths]
