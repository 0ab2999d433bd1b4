// The weight gradient on mma.sync. A block stages and multiplies by turns.
#include "loop.cuh"
#include "../weight_gradient.cuh"

struct Tables {
  i64 patch[PATCH_TABLE];
  int offset[STEP_TABLE];
};
static_assert(SLICE_PITCH % 8 == 4 && sizeof(Epilogue) <= SHARED_BYTES);

using Loop = MmaLoop<true, STEP, STEP>;

DEVICE void aim_fragments(Loop& loop, const Params& p, const Job& job) {
  int matrix = lane_id() / 8;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
    loop.left[i] = Loop::address(octet_unit(p.tiling.output, SLICE_PITCH,
                                            first_row_of_warp() / 8 + 2 * i + matrix % 2,
                                            position_in_step(matrix / 2)));
#pragma unroll
  for (int pair = 0; pair < Loop::PAIRS; ++pair)
    loop.right[pair] = Loop::address(
        job.unit_of_octet(p, SLICE_PITCH, first_column_of_warp() / 8 + 2 * pair + matrix / 2));
}

KERNEL(gemm_weight_gradient, THREADS, BLOCKS_PER_SM) {
  __shared__ Tables tables;
  const Tiling& tiling = p.tiling;
  Job job(p, blockIdx.x);
  if (job.box.taps() == 0) return;
  Retired retired;
  Loop loop(retired);
  aim_fragments(loop, p, job);

  Input input(tiling.input);
  Gradient gradient(tiling.output);
  int tile = job.split, end = p.tiles;

  // Each turn stores the tile that waits in registers, starts loading the next, and computes.
  bool waiting = false, whole = false, same_offsets = false;
  while (true) {
    if (waiting) {
      input.finish<false, true>(into_slices(shared_cells() + p.layout.patch_cell, SLICE_PITCH));
      gradient.finish<true, true>(into_slices(shared_cells(), SLICE_PITCH));
      if (!same_offsets) Tile(tiling, tile).list_offsets(tiling, 0, tables.offset);
      tile += p.splits;
      if (X_ROUNDS || W_ROUNDS) __syncthreads();  // all rounds have read the patch table
    }
#pragma unroll 1
    for (; tile < end; tile += p.splits) {
      Tile next(tiling, tile);
      if (PHASED && next.empty) continue;
      same_offsets = whole && next.whole, whole = next.whole;
      job.locate_input(p, next, input, tables.patch);
      job.locate_gradient(p, next, gradient, tables.patch);
      break;
    }
    __syncthreads();  // this stage and the next one's tables are ready

    if (tile < end) job.start_input(p, input, x), job.start_gradient(p, gradient, w);
    loop.run(waiting ? int(tiling.output.cells) / STEP : 0,
             tables.offset + position_in_step(lane_id() / 8 % 2));
    __syncthreads();  // the stage and the tables may be overwritten
    if (tile >= end) break;
    waiting = true;
  }

  Epilogue& e = *reinterpret_cast<Epilogue*>(dynamic_shared());
  job.list_columns(p, e);
  __syncthreads();
  loop.spill<true>(e.tile, [&](int column) { return e.places[column]; });
  __syncthreads();
  job.write(p, e, y, p.scalars);
}
