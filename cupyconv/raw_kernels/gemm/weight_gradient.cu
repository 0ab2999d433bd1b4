// The weight gradient of Corr3dMM, as an implicit GEMM whose sum runs over positions.
//   dw[g,f,c,t] = sum over n, o of  dy[n,g,f,o] * conj(x[n,g,c, input(o,t)])
// The kernel's w is dy, and its y is dw. A block owns ROWS filters, some chunks of channels and one
// box of taps, and walks over its share of the tiles; finish.cu adds the shares in a fixed order.
// A column tile is an *octet*: eight real channels at one tap. Taps count fastest among octets.
#include "epilogue.cuh"
#include "mma_loop.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
  Divisor row_blocks, channel_blocks, groups;
  Count tiles, tiles_per_split, filters, channels, chunks_per_block, patch_cell, output_table;
  i64 split_stride;
  View x, dy, dw;
};

struct Tables {
  i64 patch[PATCH_TABLE];
  int offset[STEP_TABLE];  // for each position of the tile, its place in the patch, in bytes
};

// A transposing ldmatrix reads four cells from each of two slices; this keeps their banks apart.
static_assert(SLICE_PITCH % 8 == 4);

constexpr int STEP = Format::CHANNELS;  // positions in one mma step
constexpr int OCTETS_PER_CHUNK = Format::CHANNELS / 8;

// The position that this lane addresses in half of a step. With 32-bit words two lanes share one.
DEVICE int position_in_step(int half) { return half * STEP / 2 + lane_id() % 8 * STEP / 16; }

// The address of this lane's row of an octet, in a patch whose chunks have `cells` cells.
template <class Loop>
DEVICE u32 octet_address(int octet, int cells, int cell) {
  int slice = OCTETS_PER_CHUNK == 2 ? octet % 2 : lane_id() % 2;
  return Loop::address(slice, octet / OCTETS_PER_CHUNK * cells + cell);
}

template <class Loop>
DEVICE void aim_fragments(Loop& loop, const Params& p, const Box& box, int channels) {
  int matrix = lane_id() / 8, octets = (channels * PARTS + 7) / 8 * box.taps();
#pragma unroll
  for (int i = 0; i < ROW_TILES; ++i)
    loop.left[i] = octet_address<Loop>(first_row_of_warp() / 8 + 2 * i + matrix % 2,
                                       p.tiling.output.cells, position_in_step(matrix / 2));
#pragma unroll
  for (int pair = 0; pair < Loop::PAIRS; ++pair) {
    int octet = smaller(first_column_of_warp() / 8 + 2 * pair + matrix / 2, octets - 1);
    int cell = box.take_tap(p.tiling, octet).cell;
    loop.right[pair] = octet_address<Loop>(octet, p.tiling.input.cells, p.patch_cell + cell);
  }
}

struct Tile {
  Index first[4];  // output
  int size[4];     // less than a whole tile at the far edges
  bool whole = true, empty = false;

  DEVICE Tile(const Tiling& tiling, int index) {
    take_tile(tiling, index, first);
#pragma unroll
    for (int a = 0; a < 4; ++a) {
      const PatchAxis& axis = tiling.output.axis[a];
      Index left = axis.size - first[a];
      empty |= left <= 0;
      if (PHASED && a > 0 && left > 0) left = (left + axis.step - 1) / tiling.axis[a - 1].phases;
      size[a] = smaller<Index>(left, axis.cells.value);
      whole &= left >= axis.cells.value;
    }
  }
};

DEVICE void locate_operands(const Params& p, const Box& box, const Tile& tile, i64* table) {
  const Tiling& tiling = p.tiling;
  Index origin[4] = {tile.first[0]};
  for (int a = 0; a < 3; ++a)
    origin[a + 1] = taps_of<false>(tiling.axis[a].axis, tile.first[a + 1]).input + box.reach[a];
  locate<HAS_RUNS, EXTENDED>(tiling.input, origin, tiling.boundary, p.chunks_per_block, table, 0);
  locate<false, false>(tiling.output, tile.first, CONSTANT, ROWS / STEP, table + p.output_table,
                       THREADS / 2);
}

// A complex product dy * conj(x) is put together from its four real ones.
template <class T>
DEVICE T sum_at(int filter, int column) {
  const Sum* sum = epilogue().tile + filter * PARTS * TILE_PITCH + column;
  if constexpr (is_complex<T>) return {sum[0] + sum[TILE_PITCH + 1], sum[TILE_PITCH] - sum[1]};
  else return sum[0];
}

KERNEL(gemm_weight_gradient, THREADS, BLOCKS_PER_SM) {
  __shared__ Tables tables;
  const Tiling& tiling = p.tiling;
  int index = blockIdx.x, chunks = p.chunks_per_block;
  int filter = take(index, p.row_blocks) * FILTERS,
      channel = take(index, p.channel_blocks) * chunks * CHUNK;
  int filters = smaller(FILTERS, int(p.filters) - filter);
  int channels = smaller(chunks * CHUNK, int(p.channels) - channel);
  Taps all_taps[3];
  for (int a = 0; a < 3; ++a) all_taps[a] = {0, tiling.axis[a].axis.taps, 0};
  Box box(tiling, all_taps, index);
  if (box.taps() == 0) return;
  int group = take(index, p.groups), split = index;

  using Loop = MmaLoop<true, STEP, STEP>;
  volatile double retired[LONG_SUM ? Loop::SUMS : 1];
  Loop loop(retired);
  aim_fragments(loop, p, box, channels);

  Stager<X, X_DEPTH, X_ROUNDS, X_VECTOR, X_RAGGED> input(tiling.input, tables.patch);
  Stager<W, W_DEPTH, W_ROUNDS, W_VECTOR, W_RAGGED> gradient(tiling.output,
                                                            tables.patch + p.output_table);
  int positions = tiling.output.cells;
  int tile = split * p.tiles_per_split, end = smaller<int>(p.tiles, tile + p.tiles_per_split);

  // Each turn stores the tile that waits in registers, starts loading the next, and computes.
  bool waiting = false, whole = false, same_offsets = false;
  while (true) {
    if (waiting) {
      input.template finish<false, true>(shared_cells() + p.patch_cell);
      gradient.template finish<true, true>(shared_cells());
      if (!same_offsets) {
        Tile staged(tiling, tile);
#pragma unroll 1
        for (int position = threadIdx.x; position < positions; position += THREADS)
          tables.offset[position] = cell_of_position(tiling, position, staged.size) * sizeof(Unit);
      }
      tile += 1;
      if (X_ROUNDS || W_ROUNDS) __syncthreads();  // all rounds have read the patch table
    }
#pragma unroll 1
    for (; tile < end; ++tile) {
      Tile next(tiling, tile);
      if (PHASED && next.empty) continue;
      same_offsets = whole && next.whole, whole = next.whole;
      locate_operands(p, box, next, tables.patch);
      break;
    }
    __syncthreads();  // this stage and the next one's tables are ready

    if (tile < end) {
      input.start(x + p.x.at(0, group, channel), channels);
      gradient.start(w + p.dy.at(0, group, filter), filters);
    }
    loop.run(waiting ? positions / STEP : 0, tables.offset + position_in_step(lane_id() / 8 % 2));
    __syncthreads();  // the stage and the tables may be overwritten
    if (tile >= end) break;
    waiting = true;
  }

  // List the columns in the order that dw has in memory.
  loop.spill(epilogue().tile, TILE_PITCH);
  int taps = box.taps(), columns = channels * taps;
#pragma unroll 1
  for (int i = threadIdx.x; i < columns; i += THREADS) {
    int c = CHANNELS_FASTEST ? i % channels : i / taps,
        tap = CHANNELS_FASTEST ? i / channels : i % taps;
    epilogue().places[i] = (c * PARTS / 8 * taps + tap) * 8 + c * PARTS % 8;
    epilogue().offsets[i] = (box.take_tap(tiling, tap).weight + c * p.dw.channel) * i64(sizeof(Y));
  }
  if (threadIdx.x < filters) epilogue().bias[threadIdx.x] = {};
  __syncthreads();
  Y* corner = y + p.dw.at(filter, group, channel) + split * p.split_stride;
  write_tile(corner, p.scalars, filters, p.dw.outer, columns, false,
             [](int row, int i) { return sum_at<Value>(row, epilogue().places[i]); });
}
