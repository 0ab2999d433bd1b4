// The weight gradient of Corr3dMM, as an implicit GEMM whose sum runs over positions.
//   dw[g,f,c,t] = sum over n, o of  dy[n,g,f,o] * conj(x[n,g,c, input(o,t)])
// This is what the kernels in mma/ and wgmma/ share. Each defines its `Layout` first.
//
// The kernel's w is dy, and its y is dw. A block's *job* is ROWS filters, some chunks of channels,
// one box of taps, and a share of the tiles; finish.cu adds the shares in a fixed order.
// Tiles are dealt out in turn, so that neighbours are read at the same time and meet in L2.
// Columns come in *octets*: eight real channels at one tap. Taps count fastest among octets.
#pragma once
#include "epilogue.cuh"
#include "stager.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
  Divisor row_blocks, channel_blocks, groups;
  Count tiles, splits, filters, channels, output_table;
  i64 split_stride, writes_vectors;
  View x, dy, dw;
  Layout layout;
};

constexpr int STEP = Format::CHANNELS;  // positions in one step
constexpr int OCTETS_PER_CHUNK = Format::CHANNELS / 8, FILTERS = ROWS / PARTS;

using Input = Stager<X, X_ACCESS, X_DEPTH, X_ROUNDS, X_RAGGED>;
using Gradient = Stager<W, W_ACCESS, W_DEPTH, W_ROUNDS, W_RAGGED>;

// The position that this lane addresses in half of a step. With 32-bit words two lanes share one.
DEVICE int position_in_step(int half) { return half * STEP / 2 + lane_id() % 8 * STEP / 16; }

// The unit that holds this lane's row of an octet. With 32-bit words a transposing ldmatrix reads
// four cells from each of two slices, so `slice_pitch` is 4 more than a multiple of 8.
DEVICE int octet_unit(const Patch& patch, int slice_pitch, int octet, int cell) {
  int slice = OCTETS_PER_CHUNK == 2 ? octet % 2 : lane_id() % 2;
  return slice * slice_pitch + octet / OCTETS_PER_CHUNK * int(patch.pitch.value) + cell;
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

  // For each position, its place in the patch, in bytes from `base`.
  DEVICE void list_offsets(const Tiling& tiling, int base, int* offsets) const {
#pragma unroll 1
    for (int position = stager_id(); position < tiling.output.cells; position += STAGERS)
      offsets[position] = base + cell_of_position(tiling, position, size) * sizeof(Unit);
  }
};

// Takes the place of the last stage. The tile's columns are in the order that dw has in memory.
struct Epilogue {
  SumTile<ROWS, COLUMNS> tile;
  i64 offsets[COLUMNS];  // of each in dw
  int places[COLUMNS];   // where each of the block's columns goes; COLUMNS for a spare one
};

// A complex product dy * conj(x) is put together from its four real ones.
template <class T>
DEVICE T sum_at(SumTile<ROWS, COLUMNS>& tile, int row, int column) {
  if constexpr (is_complex<T>)
    return {tile(row, column) + tile(row + 1, column + 1),
            tile(row + 1, column) - tile(row, column + 1)};
  else return tile(row, column);
}

struct Job {
  int filter, channel, filters, channels, group, split;
  Box box;

  DEVICE Job(const Params& p, int index) {
    int most_channels = int(p.tiling.input.chunks.value) * CHUNK;
    filter = take(index, p.row_blocks) * FILTERS;
    channel = take(index, p.channel_blocks) * most_channels;
    filters = smaller(FILTERS, int(p.filters) - filter);
    channels = smaller(most_channels, int(p.channels) - channel);
    Taps all_taps[3];
    for (int a = 0; a < 3; ++a) all_taps[a] = {0, p.tiling.axis[a].axis.taps, 0};
    box = Box(p.tiling, all_taps, index);
    group = take(index, p.groups), split = index;
  }

  DEVICE int octets() const { return (channels * PARTS + 7) / 8 * box.taps(); }

  // The octet in the block's columns from 8 * `slot` on. A slide's taps are a fragment apart.
  DEVICE int octet_in(int slot) const {
    return box.sliding_tap(slot / (2 * SLIDE) * 2 + slot % 2, slot / 2 % SLIDE);
  }

  // This lane's row of that octet at a tile's first position. Spare slots repeat the first.
  DEVICE int unit_of_octet(const Params& p, int slice_pitch, int slot) const {
    int octet = octet_in(slot) < octets() ? octet_in(slot) : 0;
    int cell = box.take_tap(p.tiling, octet).cell;
    return octet_unit(p.tiling.input, slice_pitch, octet, p.layout.patch_cell + cell);
  }

  DEVICE void locate_input(const Params& p, const Tile& tile, Input& input, i64* table) const {
    const Tiling& tiling = p.tiling;
    Index origin[4] = {tile.first[0]};
    for (int a = 0; a < 3; ++a)
      origin[a + 1] = taps_of<false>(tiling.axis[a].axis, tile.first[a + 1]).input + box.reach[a];
    input.template locate<HAS_RUNS, EXTENDED>(origin, tiling.boundary, table, 0);
  }

  DEVICE void locate_gradient(const Params& p, const Tile& tile, Gradient& gradient,
                              i64* table) const {
    gradient.template locate<false, false>(tile.first, CONSTANT, table + p.output_table,
                                           STAGERS / 2);
  }

  DEVICE void start_input(const Params& p, Input& input, const X* x) const {
    input.start(x + p.x.at(0, group, channel), channels);
  }

  DEVICE void start_gradient(const Params& p, Gradient& gradient, const W* dy) const {
    gradient.start(dy + p.dy.at(0, group, filter), filters);
  }

  DEVICE void list_columns(const Params& p, Epilogue& e) const {
    int taps = box.taps();
#pragma unroll 1
    for (int column = threadIdx.x; column < COLUMNS; column += THREADS) {
      int octet = octet_in(column / 8), tap = u32(octet) % u32(taps);
      i64 weight = box.take_tap(p.tiling, octet).weight;
      int c = (8 * octet + column % 8) / PARTS;
      int place = CHANNELS_FASTEST ? tap * channels + c : c * taps + tap;
      e.places[column] = c < channels ? place * PARTS + column % PARTS : COLUMNS;
      if (c < channels && column % PARTS == 0)
        e.offsets[place] = (weight + c * p.dw.channel) * i64(sizeof(Y));
    }
  }

  DEVICE void write(const Params& p, Epilogue& e, Y* dw, const Scalars& scalars) const {
    Y* corner = dw + p.dw.at(filter, group, channel) + split * p.split_stride;
    write_tile<FILTERS, COLUMNS / PARTS>(
        {corner, filters, channels * box.taps(), p.dw.outer, e.offsets, p.writes_vectors != 0},
        scalars,
        [&](int row, int column) { return sum_at<Value>(e.tile, row * PARTS, column * PARTS); });
  }
};
