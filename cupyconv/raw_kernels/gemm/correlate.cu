// Corr3dMM and its input gradient, as an implicit GEMM with no column buffer.
//   y[n,g,f,o] = sum over t, c of  w[g,f,c,t] * x[n,g,c, input(o,t)]
// A block owns ROWS filters and one tile of outputs. A *stage* is some chunks of channels and one
// box of taps: the block stages that input patch and those packed filters, then takes one mma step
// for each chunk and tap. Other blocks on the multiprocessor compute while it stages.
// A tile lies in one output phase, so a strided input gradient never meets an inserted zero.
// Where the phases of the last axis all read the same inputs, as when the filter is as wide as the
// stride, the planner makes them MERGED_PHASES rows of one tile: one patch, and contiguous stores.
#include "epilogue.cuh"
#include "mma_loop.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;  // its w_stride counts taps of the packed filter
  Divisor row_blocks, groups, stages_per_box;
  Count stages, stages_per_split, filters, channels, taps, chunks_per_stage, patch_cell;
  i64 split_stride, phase_stride, writes_vectors;
  View x, y, bias;
};

struct Steps {
  int filter[STEP_TABLE];  // for each step of a stage, its place among the packed filters
  int offset[STEP_TABLE];  // and its place in the patch, in bytes
};

struct Tables {
  i64 patch[PATCH_TABLE];
  Steps steps[2];  // of one box, and of the next
};
static_assert(STEP_TABLE <= THREADS && ROWS <= THREADS);

// Fills the tables for a box, and returns how many of its taps reach this tile.
DEVICE int open_box(const Params& p, const Index (&first_output)[4], int index, i64* patch,
                    Steps& steps) {
  const Tiling& tiling = p.tiling;
  Taps taps[3];
  for (int a = 0; a < 3; ++a)
    taps[a] = taps_of<UPSAMPLED>(tiling.axis[a].axis, first_output[a + 1]);
  Box box(tiling, taps, index);
  if (box.taps() == 0) return 0;
  Index origin[4] = {first_output[0]};
  for (int a = 0; a < 3; ++a) origin[a + 1] = taps[a].input + box.reach[a];
  locate<HAS_RUNS, EXTENDED>(tiling.input, origin, tiling.boundary, p.chunks_per_stage, patch,
                             THREADS / 2);
  int step = threadIdx.x, chunk = step;
  if (step < p.chunks_per_stage * box.taps()) {
    Box::Tap tap = box.take_tap(tiling, chunk);
    steps.filter[step] = chunk * p.taps + tap.weight;
    steps.offset[step] = (chunk * tiling.input.cells + tap.cell) * sizeof(Unit);
  }
  return box.taps();
}

constexpr int PACKED_STEP = SLICES * ROWS;  // units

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
          reinterpret_cast<const Unit*>(source + u64(filters[i]) * (PACKED_STEP * sizeof(Unit)));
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

template <class Loop>
DEVICE void aim_fragments(Loop& loop, const Params& p) {
  int matrix = lane_id() / 8, row = lane_id() % 8, limit[4];
  for (int a = 0; a < 4; ++a) limit[a] = p.tiling.output.axis[a].cells.value;
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
    loop.left[i] = Loop::address(matrix / 2, first_row_of_warp() + 16 * i + 8 * (matrix % 2) + row);
#pragma unroll
  for (int pair = 0; pair < Loop::PAIRS; ++pair) {
    int position = first_column_of_warp() + 16 * pair + 8 * (matrix / 2) + row;
    loop.right[pair] =
        Loop::address(matrix % 2, p.patch_cell + cell_of_position(p.tiling, position, limit));
  }
}

template <class T>
DEVICE T sum_at(u32 filter, u32 column) {
  u32 row = (filter * MERGED_PHASES + column % MERGED_PHASES) * PARTS;
  const Sum* sum = epilogue().tile + row * TILE_PITCH + column / MERGED_PHASES;
  if constexpr (is_complex<T>) return {sum[0], sum[TILE_PITCH]};
  else return sum[0];
}

KERNEL(gemm_correlate, THREADS, BLOCKS_PER_SM) {
  __shared__ Tables tables;
  const Tiling& tiling = p.tiling;
  int index = blockIdx.x, row_block = take(index, p.row_blocks);
  Index first_output[4];
  take_tile(tiling, index, first_output);
  int group = take(index, p.groups), split = index;

  using Loop = MmaLoop<false, ROWS, 1>;
  volatile double retired[LONG_SUM ? Loop::SUMS : 1];
  Loop loop(retired);
  aim_fragments(loop, p);

  int chunks = p.chunks_per_stage, all_chunks = (p.channels + CHUNK - 1) / CHUNK;
  const Unit* packed =
      reinterpret_cast<const Unit*>(w) +
      i64(group * p.row_blocks.value + row_block) * all_chunks * p.taps * PACKED_STEP;
  Stager<X, X_DEPTH, X_ROUNDS, X_VECTOR, X_RAGGED> input(tiling.input, tables.patch);
  int stage = split * p.stages_per_split, end = smaller<int>(p.stages, stage + p.stages_per_split);
  int box = stage, part = take(box, p.stages_per_box);

  // Each turn stores the stage that waits in registers, starts loading the next, and computes.
  int steps = 0, chunk = 0, box_taps = 0, table = 0;  // of the waiting stage
  while (true) {
    const int* offsets = tables.steps[table].offset;
    if (steps > 0) {
      copy_filters(packed + i64(chunk * p.taps) * PACKED_STEP, tables.steps[table].filter, steps);
      input.template finish<false, false>(shared_cells() + p.patch_cell);
      stage += 1, part += 1;
      if (part == p.stages_per_box.value) box += 1, part = 0, box_taps = 0;
    }
    if (box_taps == 0 && stage < end) {
      if (X_ROUNDS) __syncthreads();  // all rounds have read the patch table
      table ^= 1;
#pragma unroll 1
      while (stage < end &&
             (box_taps = open_box(p, first_output, box, tables.patch, tables.steps[table])) == 0)
        stage += p.stages_per_box.value - part, box += 1, part = 0;
    }
    if constexpr (ARCH >= 80) wait_for_copies();
    __syncthreads();  // this stage and the next one's tables are ready

    chunk = part * chunks;
    if (stage < end)
      input.start(x + p.x.at(0, group, chunk * CHUNK),
                  smaller<int>(chunks * CHUNK, p.channels - chunk * CHUNK));
    loop.run(steps, offsets);
    __syncthreads();  // the stage and the tables may be overwritten
    if (stage >= end) break;
    steps = smaller(chunks, all_chunks - chunk) * box_taps;
  }

  loop.spill(epilogue().tile, TILE_PITCH);
  int positions = tiling.output.cells;
#pragma unroll 1
  for (int position = threadIdx.x; position < positions; position += THREADS) {
    int rest = position;
    i64 offset = offset_of<0, 3, false, false>(tiling.output, first_output, CONSTANT, rest);
    for (int phase = 0; phase < MERGED_PHASES; ++phase)
      epilogue().offsets[position * MERGED_PHASES + phase] =
          offset + phase * p.phase_stride * i64(sizeof(Y));
  }
  int filter = row_block * FILTERS;
  int filters = smaller(FILTERS, int(p.filters) / MERGED_PHASES - filter);
  if (threadIdx.x < filters)
    epilogue().bias[threadIdx.x] = bias_at(bias, p.bias.at(0, group, filter + threadIdx.x));
  __syncthreads();
  Y* corner = y + p.y.at(0, group, filter) + split * p.split_stride;
  write_tile(corner, p.scalars, filters, p.y.channel, positions * MERGED_PHASES, p.writes_vectors,
             [](int row, int column) { return sum_at<Value>(row, column); });
}
