"""The mma.sync main loop: each shape of block, though small problems would choose few of them."""

import numpy as np
import pytest

from cupyconv.raw_kernels.gemm.mma import correlate, weight_gradient

from support import PASSES, compare, each_pass, planned

PLANNERS = {"forward": correlate, "grad_weight": weight_gradient}
DTYPES = {2: ["f8", "f4"], 1: ["f2"]}  # by the registers that a sum takes
BLOCKS = [
    (direction, registers, shape, dtype)
    for direction, planner in PLANNERS.items()
    for registers, shapes in planner.SHAPES.items()
    for shape in shapes
    for dtype in DTYPES[registers]
]


@pytest.mark.parametrize(("direction", "registers", "shape", "dtype"), BLOCKS, ids=str)
@pytest.mark.one_in(10)
def test_each_block_is_right(
    device, monkeypatch, prefer_method, direction, registers, shape, dtype
):
    monkeypatch.setitem(PLANNERS[direction].SHAPES, registers, (shape,))
    prefer_method("on mma.sync")
    rows = 16 * shape.row_tiles * shape.row_warps
    x, w, y = (2, 20, 9, 21), (rows + 3, 20, 3, 2), (2, rows + 3, 7, 20)  # a block and a part
    args = each_pass(x, w, y)[PASSES.index(direction)]
    assert f"on mma.sync; {rows} filters" in planned(*args, dtype=dtype, algo="gemm").method
    compare(device, "gemm", x, w, np.dtype(dtype), [direction])
