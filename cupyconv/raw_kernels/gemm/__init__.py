"""Corr3dMM and its gradients as implicit GEMM on tensor cores.

`correlate` plans the forward pass and the input gradient, and `weight_gradient` the third pass.
Both list the ways to cut up a problem (`search`), and rank them by `cost`.
"""

from __future__ import annotations

from cupyconv.candidate import Candidate, Card, UnsupportedError
from cupyconv.lowering import Correlation
from cupyconv.raw_kernels import finish
from cupyconv.raw_kernels.formats import format_for
from cupyconv.raw_kernels.gemm import mma, wgmma

# Offsets and coordinates have 64 bits, but the counts of channels, taps and tiles have 32.
MAX_COUNT = 2**30


def candidates(c: Correlation, card: Card, count: int) -> list[Candidate]:
    c.require_tuned_kind()
    c = c.in_three_axes()
    if max(c.channels * c.taps, c.filters) >= MAX_COUNT:
        raise UnsupportedError("takes fewer than 2**30 filters, and weights in each")
    fmt = format_for(c, card)
    found = wgmma.candidates(c, card, fmt, count) + mma.candidates(c, card, fmt, count)
    if not found:
        raise UnsupportedError("would need too many blocks for this shape")
    # The model ranks cuts, which all move the same arrays, and so leaves that out.
    moving = c.bytes / finish.MEMORY_BYTES_PER_SECOND
    return [f._replace(seconds=(f.seconds**3 + (1.2 * moving) ** 3) ** (1 / 3)) for f in found]
