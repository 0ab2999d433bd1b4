// The correlation on wgmma. Blocks are persistent: each takes job after job, and its producers run
// ahead across them. The copy engine brings the packed filters.
#include "columns.cuh"

struct BoxTables {
  i64 patch[PATCH_TABLE];
  Steps steps;
};

struct Tables {
  BoxTables boxes[TEAMS][2];  // a team's warps may be a box apart
};

DEVICE void copy_filters(const Ring& ring, const Unit* packed, const Steps& table, int steps) {
  constexpr int BYTES = PACKED_STEP * sizeof(Unit);
  // The lanes of a warp issue their copies one by one, so neighbouring steps go to different warps.
  int step = lane_id() * TEAM_WARPS + stager_id() / 32;
  if (step >= steps) return;
  copy_bulk(shared_address(ring.units()) + step * BYTES, packed + i64(table.filter[step]) * PACKED_STEP, BYTES,
            ring.full());
  ring.offsets()[step] = shared_address(ring.units()) + table.offset[step];
}

DEVICE void produce(const Params& p, const X* x, const W* w, int team) {
  BoxTables* boxes = tables_of_kernel<Tables>().boxes[team];
  Ring ring(p.layout);
  Input input(p.tiling.input);
  int table = 0;
  u32 turn = 0;
#pragma unroll 1
  for (int index = blockIdx.x; index < p.layout.jobs; index += p.layout.blocks) {
    int open = -1, box_taps = 0;
#pragma unroll 1
    for (int stage = Job(p, index).first_stage(p), end = Job(p, index).end_stage(p); stage < end;
         ++stage, ring.advance()) {
      if (turn++ % TEAMS != team) continue;
      Job job(p, opaque(index));  // cheaper to work out again than to keep
      int box = stage, chunk = take(box, p.stages_per_box) * p.chunks_per_stage();
      if (box != open) {
        open = box, table ^= 1;
        box_taps = job.open_box(p, box, input, boxes[table].patch, boxes[table].steps);
        sync_team(team);
      }
      int steps = smaller(p.chunks_per_stage(), p.chunks() - chunk) * box_taps;
      const Unit* packed = job.packed(p, w, chunk);
#ifndef NO_LOAD
      if (steps > 0) job.start(p, input, x, chunk);
#endif
      ring.wait_until_free();
      copy_filters(ring, packed, boxes[table].steps, steps);
#ifndef NO_LOAD
      if (steps > 0)
        input.finish<false, false>(into_slices(ring.units() + p.layout.patch_cell, p.layout.slice_pitch));
#endif
      ring.hand_over(steps);
    }
  }
}

DEVICE void consume(const Params& p, const Bias* bias, Y* y) {
  Ring ring(p.layout);
  Retired retired;
  Loop loop(p.layout, retired);
  aim_fragments(loop, p);
#pragma unroll 1
  for (int index = blockIdx.x; index < p.layout.jobs; index += p.layout.blocks) {
    loop.sums.clear();
#pragma unroll 1
    for (int left = Job(p, index).end_stage(p) - Job(p, index).first_stage(p); left > 0; --left)
      loop.consume(ring, 0);
#ifdef NO_WRITE
    if (loop.sums.recent[0] == 1.2345e30f)
#endif
    if (keeps_old(p.scalars)) write_sums<true>(p, Job(p, opaque(index)), loop, bias, y);
    else write_sums<false>(p, Job(p, opaque(index)), loop, bias, y);
  }
}

KERNEL(wgmma_correlate, ALL_THREADS, BLOCKS_PER_SM) {
  take_roles([&](int team) { produce(p, x, w, team); }, [&] { consume(p, bias, y); });
}
