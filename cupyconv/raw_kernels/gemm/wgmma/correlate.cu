// The correlation on wgmma. Blocks are persistent: each takes job after job, and its producers run
// ahead across them. The copy engine brings the packed filters.
#include "results.cuh"
#include "scaling.cuh"

struct Tables {
  Steps steps[TEAMS][2];  // one for each patch table
  Scales<1>::Notes notes[TEAMS];
};

// The block's job in a round. Blocks move up by one each round, or with jobs that differ by turns,
// as output phases do, some would get all the long ones.
DEVICE int job_in_round(const Params& p, int round) {
  return round * p.layout.blocks.value + int(blockIdx.x + round) % p.layout.blocks;
}

DEVICE int rounds_of_block(const Params& p) {
  int last = p.layout.marks_per_block - 1;
  return last + (job_in_round(p, last) < p.layout.jobs);
}

// Calls `work(index, mark)` for each job of this block.
template <class Work>
DEVICE void for_each_job(const Params& p, u8* marks, Work work) {
#pragma unroll 1
  for (int round = 0, rounds = rounds_of_block(p); round < rounds; ++round)
    if (!REDOES || uniform(marks[round])) work(job_in_round(p, round), marks + round);
}

DEVICE void copy_filters(const Ring& ring, const Unit* packed, const Steps& table, int steps) {
  constexpr int BYTES = STEP_TAPS * PACKED_TAP * sizeof(Unit);
  // The lanes of a warp issue their copies one by one, so neighbouring steps go to different warps.
  int step = lane_id() * (STAGERS / 32) + stager_id() / 32;
  if (step >= steps) return;
  u32 buffer = shared_address(ring.units());
  copy_bulk(buffer + step * BYTES, packed + i64(table.filter[step]) * PACKED_TAP, BYTES,
            ring.full());
  ring.offsets()[step] = buffer + table.offset[step];
}

DEVICE void produce(const Params& p, const X* x, const W* w, u8* marks, int w_exponent, int team) {
  Steps* step_tables = tables_of_kernel<Tables>().steps[team];
  Scales<1> scales(tables_of_kernel<Tables>().notes[team], team, w_exponent);
  Ring ring(p.layout);
  Input input(p.tiling.input);
  int table = 0;
  u32 turn = 0;
  for_each_job(p, marks, [&](int index, u8*) INLINE {
    int open = -1, box_taps = 0;
    float factor = 1;
#pragma unroll 1
    for (int stage = Job(p, index).first_stage(p), end = Job(p, index).end_stage(p); stage < end;
         ++stage, ring.advance()) {
      if (turn++ % TEAMS != team) continue;
      Job job(p, opaque(index));  // cheaper to work out again than to keep
      int box = stage, chunk = take(box, p.stages_per_box) * p.chunks_per_stage();
      if (box != open) {
        open = box, table ^= 1;
        box_taps =
            job.open_box(p, box, input, patch_table(p.layout, team, table), step_tables[table]);
        sync_team(team);
      }
      int steps = factor == 0 ? 0 : smaller(p.chunks_per_stage(), p.chunks() - chunk) * box_taps;
      if (steps == 0) ring.wait_until_free();
#pragma unroll 1
      for (bool again = false; steps > 0; again = true) {
        job.start(p, input, x, chunk);
        ring.wait_until_free();
        if (!again) copy_filters(ring, job.packed(p, w, chunk), step_tables[table], steps);
        Range range = input.finish<false, false>(
            into_slices(ring.units() + p.layout.patch_cell, p.layout.slice_pitch), scales[0]);
        if (!SCALES || scales.judge({range}, factor) != scales.AGAIN) break;
      }
      ring.hand_over({factor == 0 ? 0 : steps, factor});
    }
  });
}

DEVICE void consume(const Params& p, const Bias* bias, Y* y, u8* marks) {
  Ring ring(p.layout);
  Retired retired;
  WgmmaLoop<TapWalk> loop(p.layout, TapWalk(p), retired);
  for_each_job(p, marks, [&](int index, u8* mark) INLINE {
    loop.sums.clear();
    bool whole = true;
#pragma unroll 1
    for (int left = Job(p, index).end_stage(p) - Job(p, index).first_stage(p); left > 0; --left)
      whole &= loop.consume(ring);
    if (SCALES && threadIdx.x == 0) *mark = !whole;
    if (!whole) return;
    loop.sums.close();
    Job job(p, opaque(index));
    if (BLENDS && keeps_old(p.scalars)) write_sums<true>(p, job, loop.sums, bias, y);
    else write_sums<false>(p, job, loop.sums, bias, y);
  });
}

// `w_range` is that of all the filters, by which pack.cu has scaled them.
#define MORE_ARRAYS const Range *w_range, u8 *all_marks,
KERNEL_WITH(wgmma_correlate, MORE_ARRAYS, ALL_THREADS, 1) {
  u8* marks = marks_of_block(all_marks, p.layout);
  int jobs = rounds_of_block(p);
  if (REDOES && !has_marks(marks, jobs)) return;
  Range filters = SCALES ? w_range->of_warp() : Range{};
  if (!filters.fits(filters.exponent(0))) {
    for (int i = threadIdx.x; i < jobs; i += ALL_THREADS) marks[i] = true;
    return;
  }
  take_roles([&](int team) INLINE { produce(p, x, w, marks, filters.exponent(0), team); },
             [&]() INLINE { consume(p, bias, y, marks); });
}
