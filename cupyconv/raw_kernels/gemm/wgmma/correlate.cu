// The correlation on wgmma. Blocks are persistent: each takes job after job, and its producers run
// ahead across them. The copy engine brings the packed filters.
#include "loop.cuh"
#include "../correlate.cuh"

using Loop = WgmmaLoop<false, 1>;

// Each warp writes its own sums, so that no consumer waits for another. They go a *slab* at a time.
constexpr int SLAB_COLUMNS = 16 * SLAB_TILES * MERGED_PHASES, SLAB_FILTERS = SLAB_ROWS / MERGED_PHASES;
constexpr int SLABS_ACROSS = Loop::TILES / SLAB_TILES, SLABS = ROWS / SLAB_ROWS * SLABS_ACROSS;
static_assert(Loop::TILES % SLAB_TILES == 0 && ROWS % SLAB_ROWS == 0 && PARTS == 1);

struct Epilogue {
  SumTile<SLAB_ROWS, 16 * SLAB_TILES> slab;
  alignas(16) Value bias[FILTERS];
  i64 offsets[SLABS_ACROSS * SLAB_COLUMNS];
};

struct BoxTables {
  i64 patch[PATCH_TABLE];
  Steps steps;
};

struct Tables {
  Epilogue epilogues[WARPS];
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

DEVICE void write_sums(const Params& p, const Job& job, const Loop& loop, const Bias* bias, Y* y) {
  Epilogue& e = tables_of_kernel<Tables>().epilogues[warp_id()];
#pragma unroll 1
  for (int column = lane_id(); column < 8 * COLUMN_TILES; column += 32)
    job.locate_output(p, first_column_of_warp() + column, e.offsets + column * MERGED_PHASES);
#pragma unroll 1
  for (int filter = lane_id(); filter < job.filters(p); filter += 32)
    e.bias[filter] = job.bias_of(p, bias, filter);
  const Destination whole = job.destination(p, y, SLAB_COLUMNS, e.offsets);
#pragma unroll 1
  for (u32 slab = 0; slab < SLABS; ++slab) {
    // Registers have no run-time index, so this much of the loop is written out.
#pragma unroll
    for (int s = 0; s < SLABS; ++s)
      if (s == slab)
        loop.spill<SLAB_ROWS, SLAB_TILES>(e.slab, 0, s / SLABS_ACROSS * SLAB_ROWS,
                                          s % SLABS_ACROSS * SLAB_TILES);
    __syncwarp();
    int filter = slab / SLABS_ACROSS * SLAB_FILTERS;
    Destination to = whole;
    to.corner += filter * to.row_stride, to.rows -= filter;
    to.offsets += slab % SLABS_ACROSS * SLAB_COLUMNS;
    write_tile<32, SLAB_FILTERS, SLAB_COLUMNS>(to, p.scalars, [&](int row, int column) {
      return sum_at<Value>(e.slab, row, column) + e.bias[filter + row];
    });
    __syncwarp();
  }
}

DEVICE void consume(const Params& p, const Bias* bias, Y* y) {
  Ring ring(p.layout);
  Retired retired;
  Loop loop(p.layout, retired);
#pragma unroll
  for (int t = 0; t < Loop::TILES; ++t) {
    int cell = cell_of_column(p, first_column_of_warp() + 16 * t + lane_id() % 16);
    loop.gathered[t] = opaque(int((lane_id() / 16 * p.layout.slice_pitch + cell) * sizeof(Unit)));
  }
#pragma unroll 1
  for (int index = blockIdx.x; index < p.layout.jobs; index += p.layout.blocks) {
    loop.sums.clear();
#pragma unroll 1
    for (int left = Job(p, index).end_stage(p) - Job(p, index).first_stage(p); left > 0; --left)
      loop.consume(ring, 0);
#ifdef NO_WRITE
    if (loop.sums.recent[0] == 1.2345e30f)
#endif
    write_sums(p, Job(p, opaque(index)), loop, bias, y);
  }
}

KERNEL(wgmma_correlate, ALL_THREADS, BLOCKS_PER_SM) {
  take_roles([&](int team) { produce(p, x, w, team); }, [&] { consume(p, bias, y); });
}
