// Corr3dMM and its input gradient, as an implicit GEMM with no column buffer.
//   y[n,g,f,o] = sum over t, c of  w[g,f,c,t] * x[n,g,c, input(o,t)]
// A block owns ROWS filters and one tile of outputs. A *stage* is some chunks of channels and one
// box of taps: the block stages that input patch and those packed filters, then takes one mma step
// for each chunk and tap. Other blocks on the multiprocessor compute while it stages.
// A tile lies in one output phase, so a strided input gradient never meets an inserted zero.
#include "epilogue.cuh"
#include "mma_loop.cuh"
#include "tiling.cuh"

struct Params {
  Tiling tiling;  // its w_stride counts taps of the packed filter
  Divisor row_blocks, groups, stages_per_box;
  i64 stages, stages_per_split, split_stride;
  i64 filters, channels, taps, chunks_per_stage, patch_cell;
  View x, y, bias;
};

struct Tables {
  i64 patch[PATCH_TABLE];
  int filter[STEP_TABLE];  // for each step, its place among the packed filters of the stage
  int offset[STEP_TABLE];  // and its place in the patch, in bytes
};
static_assert(COLUMNS <= PATCH_TABLE, "the epilogue keeps its offsets there");

DEVICE void copy_filters(const Unit* packed, const int* filter_of_step, int steps) {
#pragma unroll 2
  for (u32 cell = threadIdx.x; cell < steps * ROWS; cell += THREADS) {
    const Unit* from = packed + i64(filter_of_step[cell / ROWS]) * (SLICES * ROWS) + cell % ROWS;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      Unit* to = shared_cells() + slice * SLICE_PITCH + cell;
      if constexpr (ARCH >= 80) copy_async(to, from + slice * ROWS);
      else *to = from[slice * ROWS];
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
    loop.right[pair] = Loop::address(matrix % 2, p.patch_cell + cell_of_position(p.tiling, position, limit));
  }
}

template <class T>
DEVICE T sum_at(int filter, int position) {
  const Sum* sum = shared_tile() + filter * PARTS * TILE_PITCH + position;
  if constexpr (is_complex<T>) return {sum[0], sum[TILE_PITCH]};
  else return sum[0];
}

KERNEL(gemm_correlate, THREADS, BLOCKS_PER_SM) {
  __shared__ Tables tables;
  const Tiling& tiling = p.tiling;
  int index = blockIdx.x, row_block = take(index, p.row_blocks);
  i64 first_output[4];
  take_tile(tiling, index, first_output);
  int group = take(index, p.groups), split = index;

  using Loop = MmaLoop<false, ROWS, 1>;
  volatile double retired[LONG_SUM ? Loop::SUMS : 1];
  Loop loop(retired);
  aim_fragments(loop, p);

  int chunks = p.chunks_per_stage, all_chunks = (int(p.channels) + CHUNK - 1) / CHUNK;
  const Unit* packed = reinterpret_cast<const Unit*>(w) +
                       (group * p.row_blocks.value + row_block) * all_chunks * p.taps * (SLICES * ROWS);
  int stage = split * int(p.stages_per_split), end = smaller<i64>(p.stages, stage + p.stages_per_split);
  while (stage < end) {
    int box_index = stage, first_part = take(box_index, p.stages_per_box);
    int parts = smaller(end - stage, int(p.stages_per_box.value) - first_part);
    stage += parts;

    Taps taps[3];
    for (int a = 0; a < 3; ++a) taps[a] = taps_of<UPSAMPLED>(tiling.axis[a].axis, first_output[a + 1]);
    Box box(tiling, taps, box_index);
    int box_taps = box.taps();
    if (box_taps == 0) continue;
    i64 origin[4] = {first_output[0]};
    for (int a = 0; a < 3; ++a) origin[a + 1] = taps[a].input + box.reach[a];
    locate<EXTENDED>(tiling.input, origin, tiling.boundary, chunks, tables.patch, THREADS / 2);
    static_assert(STEP_TABLE <= THREADS);
    if (threadIdx.x < chunks * box_taps) {
      int chunk = threadIdx.x;
      Box::Tap tap = box.take_tap(tiling, chunk);
      tables.filter[threadIdx.x] = chunk * p.taps + tap.weight;
      tables.offset[threadIdx.x] = (chunk * int(tiling.input.cells) + tap.cell) * sizeof(Unit);
    }
    __syncthreads();  // the tables are ready

    for (int part = first_part; part < first_part + parts; ++part) {
      int chunk = part * chunks, steps = smaller(chunks, all_chunks - chunk) * box_taps;
      copy_filters(packed + chunk * p.taps * (SLICES * ROWS), tables.filter, steps);
      Stager<X, X_DEPTH, X_VECTOR, X_RAGGED> input{tiling.input, tables.patch, x + p.x.at(0, group, chunk * CHUNK),
                                                   smaller(chunks * CHUNK, int(p.channels) - chunk * CHUNK)};
#pragma unroll 1
      for (int round = 0; round * input.ROUND < input.cells; ++round) {
        input.fetch(round);
        input.template store<false, false>(round, shared_cells() + p.patch_cell);
      }
      if constexpr (ARCH >= 80) wait_for_copies();
      __syncthreads();  // the stage is ready
      loop.run(steps, tables.offset);
      __syncthreads();  // the stage and the tables may be overwritten
    }
  }

  loop.spill(shared_tile(), TILE_PITCH);
  int positions = tiling.output.cells;
#pragma unroll 1
  for (int position = threadIdx.x; position < positions; position += THREADS) {
    int rest = position;
    tables.patch[position] = offset_of<0, 3, false>(tiling.output, first_output, CONSTANT, rest);
  }
  __syncthreads();
  int filter = row_block * (ROWS / PARTS);
  write_tile(y + p.y.at(0, group, filter) + split * p.split_stride, scalars,
             smaller(ROWS / PARTS, int(p.filters) - filter), p.y.channel, positions, tables.patch,
             [](int row, int position) { return sum_at<Value>(row, position); },
             [&](int row) { return bias_at(bias, p.bias.at(0, group, filter + row)); });
}
