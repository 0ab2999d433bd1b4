// The correlation on mma.sync. A block does one job, and stages and multiplies by turns. Other
// blocks on the multiprocessor compute while it stages.
#include "loop.cuh"
#include "../correlate.cuh"

struct Tables {
  i64 patch[PATCH_TABLE];
  Steps steps[2];  // of one box, and of the next
};

// Takes the place of the last stage.
struct Epilogue {
  SumTile<ROWS, COLUMNS> tile;
  alignas(16) Value bias[FILTERS];
  i64 offsets[COLUMNS * MERGED_PHASES];
};
static_assert(sizeof(Epilogue) <= SHARED_BYTES && ROWS <= THREADS);

DEVICE void copy_filters(const Unit* packed, const int* filter_of_step, int steps) {
  constexpr int AT_ONCE = THREADS / ROWS, COPIERS = AT_ONCE * ROWS, DEPTH = 4;
  if (threadIdx.x >= COPIERS) return;
  i64 source = opaque(i64(packed + threadIdx.x % ROWS));
  Unit* cell = shared_cells() + threadIdx.x;
#pragma unroll 1
  for (int first = threadIdx.x / ROWS; first < steps;
       first += DEPTH * AT_ONCE, cell += DEPTH * COPIERS) {
    u32 filters[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      filters[i] = filter_of_step[smaller(first + i * AT_ONCE, steps - 1)];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const Unit* from =
          reinterpret_cast<const Unit*>(source + u64(filters[i]) * (PACKED_TAP * sizeof(Unit)));
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        Unit* to = cell + i * COPIERS + slice * SLICE_PITCH;
        if (first + i * AT_ONCE >= steps) continue;
        if constexpr (ARCH >= 80) copy_async(shared_address(to), from + slice * ROWS);
        else *to = from[slice * ROWS];
      }
    }
  }
}

using Loop = MmaLoop<false, ROWS, 1>;

DEVICE void aim_fragments(Loop& loop, const Params& p) {
  int matrix = lane_id() / 8, row = lane_id() % 8;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
    loop.left[i] = Loop::address(matrix / 2 * SLICE_PITCH + first_row_of_warp() + 16 * i +
                                 8 * (matrix % 2) + row);
#pragma unroll
  for (int pair = 0; pair < Loop::PAIRS; ++pair) {
    int column = first_column_of_warp() + 16 * pair + 8 * (matrix / 2) + row;
    loop.right[pair] = Loop::address(matrix % 2 * SLICE_PITCH + cell_of_column(p, column));
  }
}

template <class T>
DEVICE T sum_at(SumTile<ROWS, COLUMNS>& tile, u32 filter, u32 column) {
  u32 row = (filter * MERGED_PHASES + column % MERGED_PHASES) * PARTS;
  column /= MERGED_PHASES;
  if constexpr (is_complex<T>) return {tile(row, column), tile(row + 1, column)};
  else return tile(row, column);
}

KERNEL(gemm_correlate, THREADS, BLOCKS_PER_SM) {
  __shared__ Tables tables;
  Job job(p, blockIdx.x);
  Retired retired;
  Loop loop(retired);
  aim_fragments(loop, p);

  Input input(p.tiling.input);
  int stage = job.first_stage(p), end = job.end_stage(p);
  int box = stage, part = take(box, p.stages_per_box);

  // Each turn stores the stage that waits in registers, starts loading the next, and computes.
  int steps = 0, chunk = 0, box_taps = 0, table = 0;  // of the waiting stage
  while (true) {
    const int* offsets = tables.steps[table].offset;
    if (steps > 0) {
      copy_filters(job.packed(p, w, chunk), tables.steps[table].filter, steps);
      input.finish<false, false>(into_slices(shared_cells() + p.layout.patch_cell, SLICE_PITCH));
      stage += 1, part += 1;
      if (part == p.stages_per_box.value) box += 1, part = 0, box_taps = 0;
    }
    if (box_taps == 0 && stage < end) {
      if (X_ROUNDS) __syncthreads();  // all rounds have read the patch table
      table ^= 1;
#pragma unroll 1
      while (stage < end &&
             (box_taps = job.open_box(p, box, input, tables.patch, tables.steps[table])) == 0)
        stage += p.stages_per_box.value - part, box += 1, part = 0;
    }
    if constexpr (ARCH >= 80) wait_for_copies();
    __syncthreads();  // this stage and the next one's tables are ready

    chunk = part * p.chunks_per_stage();
    if (stage < end) job.start(p, input, x, chunk);
    loop.run(steps, offsets);
    __syncthreads();  // the stage and the tables may be overwritten
    if (stage >= end) break;
    steps = smaller(p.chunks_per_stage(), p.chunks() - chunk) * box_taps;
  }

  Epilogue& e = *reinterpret_cast<Epilogue*>(dynamic_shared());
  loop.spill(e.tile, [](int column) { return column; });
  int positions = p.tiling.output.cells;
#pragma unroll 1
  for (int position = threadIdx.x; position < positions; position += THREADS)
    job.locate_output(p, position, e.offsets + position * MERGED_PHASES);
  if (threadIdx.x < job.filters(p)) e.bias[threadIdx.x] = job.bias_of(p, bias, threadIdx.x);
  __syncthreads();
  write_tile<FILTERS, COLUMNS * MERGED_PHASES>(
      {job.corner(p, y), job.filters(p), positions * MERGED_PHASES, p.y.channel, e.offsets,
       p.writes_vectors != 0},
      p.scalars,
      [&](int row, int column) { return sum_at<Value>(e.tile, row, column) + e.bias[row]; });
}
