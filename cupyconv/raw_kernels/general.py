"""Plans general.cu: right for every problem, and the quickest for tiny ones, in one launch."""

from __future__ import annotations

from cupyconv.candidate import SCRATCH, Candidate, Card
from cupyconv.lowering import Correlation, Unshared
from cupyconv.raw_kernels import finish, parameters
from cupyconv.raw_kernels.parameters import ceil_div, divisor
from cupyconv.raw_kernels.typical import due_seconds

THREADS = 256
MOST_WORKERS = THREADS * 256  # finish.cu adds an output's splits one after another

# H100, in instructions of one thread; a multiprocessor retires this many a second on this kernel.
INSTRUCTIONS_PER_SECOND = 1.2e11
SETUP, PER_TAP, PER_TERM = 400, 26, 12
LOAD_SECONDS = 4.5e-7  # that a wave of threads waits for a term that misses L1
SLACK = 1.1  # of a refit


def candidate(problem: Correlation, card: Card) -> Candidate:
    c = problem.solved_for_y()
    jobs, terms = c.outputs, c.terms
    most = 1 if c.order else min(MOST_WORKERS, THREADS * finish.most_splits(c))
    workers = _workers(jobs, terms, card, most)
    lanes = min(workers, THREADS)
    splits = workers // lanes
    route = finish.route(c, card, splits, SCRATCH)
    c = route.correlation

    *tap_bits, channel_bits = _share_out(c, workers.bit_length() - 1)
    params = [jobs, lanes.bit_length() - 1, route.split_stride]
    params += [*divisor(splits), *divisor(c.filters), *divisor(c.groups)]
    params += [c.channels, channel_bits, *parameters.edges(c)]
    for view in (c.x, c.w, c.y, c.bias):
        params += parameters.view(view)
    for axis, bits in zip(c.axes, tap_bits, strict=True):
        params += [*parameters.axis(axis), *divisor(axis.outputs), *divisor(axis.taps)]
        params += [axis.position_stride, bits]
    one_channel = c.channels == 1 and channel_bits == 0
    constants: parameters.Constants = {
        "THREADS": THREADS,
        "RANK": len(c.axes),
        "UPSAMPLED": c.upsamples,
        "EXTENDED": c.extends,
        "FILLED": c.fill != 0,
        **parameters.order(c),
        "UNSHARED": c.unshared,
        "CONJUGATE_X": c.x.conjugate,
        "CONJUGATE_W": c.w.conjugate,
        "CHANNELS_FASTEST": c.filters_are_fastest,
        "CHANNEL_UNROLL": 0 if one_channel else 4 if c.channels >> channel_bits >= 4 else 1,
    }
    blocks = ceil_div(jobs * lanes, THREADS) * splits
    launch = parameters.launch(
        ("general.cu", "general_correlate"),
        card,
        c,
        (c.x, c.w, c.bias, c.y),
        constants,
        params,
        blocks,
        THREADS,
    )

    instructions = jobs * (workers * SETUP + terms * (PER_TERM + PER_TAP / c.channels))
    seconds = instructions / INSTRUCTIONS_PER_SECOND / min(blocks, card.multiprocessors)
    waves = jobs * workers / (card.multiprocessors * card.threads_per_multiprocessor)
    if problem.weight_gradient:  # both its operands miss, however few threads it has
        waves = max(2 * waves, 1)
    elif c.channels == 1:  # neighbouring taps share their lines
        waves = 0
    seconds += waves * LOAD_SECONDS * terms / workers
    seconds += finish.LAUNCH_SECONDS * (1 + len(route.launches))
    method = f"plain loops, {workers} thread{'s' * (workers > 1)} for each output"

    def refit(similar: Correlation) -> Candidate:
        own = candidate(similar, card)
        return own._replace(overdue=own.seconds > SLACK * due_seconds(similar, problem, seconds))

    return Candidate("direct", method, seconds, (launch, *route.launches), route.scratch, 0, refit)


def _workers(jobs: int, terms: int, card: Card, most: int) -> int:
    """How many threads share one output's sum: enough to fill the card, and more for long sums."""
    workers = 1
    while 2 * workers <= most:
        threads_per_multiprocessor = jobs * workers / card.multiprocessors
        # Past one block it takes a second launch, which only a long sum repays.
        short = 4 if workers < THREADS else 32
        idle_card = threads_per_multiprocessor < 384 and terms >= short * workers
        long_sum = threads_per_multiprocessor < 8192 and terms >= 256 * workers
        if not (idle_card or long_sum):
            break
        workers *= 2
    return workers


def _share_out(c: Correlation, bits: int) -> list[int]:
    """Give 2**bits workers to the loops over each axis and the channels; as bits for each loop."""
    summed = c.unshared != Unshared.BY_TAP
    lengths = [axis.taps_per_output if summed else 1 for axis in c.axes] + [c.channels]
    shares = [0] * len(lengths)
    for _ in range(bits):
        # The last axis goes first, up to a warp, because its neighbours are adjacent in memory.
        coalesces = shares[-2] < 5 and lengths[-2] >> shares[-2] >= 2
        longest = max(range(len(lengths)), key=lambda loop: lengths[loop] / 2 ** shares[loop])
        shares[-2 if coalesces else longest] += 1
    return shares
