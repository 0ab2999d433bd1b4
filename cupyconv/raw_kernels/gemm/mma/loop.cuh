// The mma.sync main loop, for all three passes. It sees only shared memory: the kernels stage
// operands and say where each lane's fragments are, and epilogue.cuh takes the sums from there.
#pragma once
#include "../../geometry.cuh"
#include "../sums.cuh"

// Each slice begins with the operand that gives the rows: the filters, or dy.
struct Layout {
  Count patch_cell;  // where the input patch begins
};

constexpr int SHARED_BYTES = SLICES * SLICE_PITCH * sizeof(Unit);

DEVICE Unit* shared_cells() { return reinterpret_cast<Unit*>(dynamic_shared()); }

// TRANSPOSED: the sum runs over cells, not over the channels within a cell.
// Each step moves the left operand on by LEFT_STEP cells. The right operand is gathered: step s
// moves it to `offsets[s * OFFSET_STEP]` bytes.
template <bool TRANSPOSED, int LEFT_STEP, int OFFSET_STEP>
struct MmaLoop {
  static constexpr int PAIRS = (COLUMN_TILES + 1) / 2;  // one ldmatrix loads two column tiles
  static constexpr int PLANE_BYTES = 2 * SLICE_PITCH * sizeof(Unit);

  u32 left[ROW_TILES], right[PAIRS];  // this lane's ldmatrix addresses
  Sums sums;

  DEVICE explicit MmaLoop(Retired& retired) : sums(retired) { sums.clear(); }

  static DEVICE u32 address(int unit) { return shared_address(shared_cells() + unit); }

  DEVICE void step(Sum* into, int index, u32 offset) const {
    u32 a[ROW_TILES][Format::PLANES][4];
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
#pragma unroll
      for (int plane = 0; plane < Format::PLANES; ++plane)
        load_matrices<4, TRANSPOSED>(a[i][plane],
                                     left[i] + index * LEFT_STEP * 16 + plane * PLANE_BYTES);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      u32 b[2][Format::PLANES][2];
      bool both = 2 * pair + 1 < COLUMN_TILES;
#pragma unroll
      for (int plane = 0; plane < Format::PLANES; ++plane) {
        u32 words[4] = {}, from = right[pair] + offset + plane * PLANE_BYTES;
        if (both) load_matrices<4, TRANSPOSED>(words, from);
        else load_matrices<2, TRANSPOSED>(words, from);
#pragma unroll
        for (int k = 0; k < 4; ++k) b[k / 2][plane][k % 2] = words[k];
      }
#pragma unroll
      for (int j = 0; j < 1 + both; ++j)
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i)
          Format::multiply(into + (i * COLUMN_TILES + 2 * pair + j) * 4, a[i], b[j]);
    }
  }

  // Takes LENGTH steps. `offset` is read one step ahead, so that the next steps need not wait for
  // it.
  template <int LENGTH>
  DEVICE void take_steps(Sum* into, int& done, int steps, const int* offsets, u32& offset) const {
#pragma unroll
    for (int s = 0; s < LENGTH; ++s)
      step(into, done + s, s == 0 ? offset : offsets[(done + s) * OFFSET_STEP]);
    done += LENGTH;
    offset = offsets[smaller(done, steps - 1) * OFFSET_STEP];
  }

  template <class Steps>
  DEVICE void chain(Steps take_all_steps) {
    if constexpr (SHORT_CHAINS) {
      Sum fresh[SUMS] = {};
      take_all_steps(fresh);
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums.recent[i] += fresh[i];
    } else {
      take_all_steps(sums.recent);
    }
    sums.count_chain();
  }

  DEVICE void run(int steps, const int* offsets) {
    if (steps == 0) return;
    int done = 0;
    u32 offset = offsets[0];
#pragma unroll 1
    while (done + CHAIN <= steps)
      chain([&](Sum* into) { take_steps<CHAIN>(into, done, steps, offsets, offset); });
    if (TAIL && done < steps)
      chain([&](Sum* into) {
#pragma unroll 1
        while (done + 2 <= steps) take_steps<2>(into, done, steps, offsets, offset);
        if (done < steps) take_steps<1>(into, done, steps, offsets, offset);
      });
    sums.retire_if_due();
  }

  // Writes the warp's sums into the block's tile, each column at `place_of(column)`.
  // With SPARES, a column whose place is past the tile is left out.
  template <bool SPARES = false, class Tile, class PlaceOf>
  DEVICE void spill(Tile& tile, PlaceOf place_of) {
    sums.close();
#pragma unroll
    for (int j = 0; j < 2 * COLUMN_TILES; ++j) {
      int place = place_of(first_column_of_warp() + j / 2 * 8 + lane_id() % 4 * 2 + j % 2);
      if (SPARES && place >= COLUMNS) continue;
#pragma unroll
      for (int i = 0; i < 2 * ROW_TILES; ++i)
        tile(first_row_of_warp() + 8 * i + lane_id() / 4, place) =
            sums.recent[(i / 2 * COLUMN_TILES + j / 2) * 4 + i % 2 * 2 + j % 2];
    }
  }
};
