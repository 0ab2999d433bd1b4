// How outputs are cut into tiles and taps into boxes. One tile and one box need one input patch.
#pragma once
#include "patch.cuh"

struct TiledAxis {
  Axis axis;
  Divisor phases;    // a tile takes every phases-th output, and all of those have the same taps
  Divisor tiles;     // in each phase
  Divisor box_step;  // a box takes every box_step-th of those taps
  Divisor boxes;
  Count box_size;
  Divisor runs;  // tap j of a box reads run j % runs of the patch, `shift * (j / runs)` cells in
  Count shift;
};

struct Tiling {
  TiledAxis axis[3];
  Divisor batch_tiles;
  Patch input, output;
  i64 boundary;
};

// Takes a tile's digits from `index`, and gives its first output. Phases come first, so that tiles
// that interleave in memory run at the same time and meet in L2.
DEVICE void take_tile(const Tiling& tiling, int& index, Index (&first)[4]) {
#pragma unroll
  for (int a = 2; a >= 0; --a) first[a + 1] = PHASED ? take(index, tiling.axis[a].phases) : 0;
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    const PatchAxis& tile = tiling.output.axis[a + 1];
    first[a + 1] += take(index, tiling.axis[a].tiles) * tile.cells.value * tile.step;
  }
  first[0] = take(index, tiling.batch_tiles) * tiling.output.axis[0].cells.value;
}

// The input cell that the first tap of a box reads for a position of the tile. Positions from
// `limit` on lack an output, and borrow the first cell: it is staged, and some real output reads
// it.
DEVICE int cell_of_position(const Tiling& tiling, int position, const int (&limit)[4]) {
  int cell = 0, pitch = 1;
  bool inside = true;
#pragma unroll
  for (int a = 3; a >= 0; --a) {
    int along = a == 0 ? position : take(position, tiling.output.axis[a].cells);
    inside &= along < limit[a];
    cell += along * pitch;
    pitch *= int(tiling.input.axis[a].cells.value);
  }
  return inside ? cell : 0;
}

struct Box {
  int count[3];
  Index first_tap[3];  // in the filter
  Index reach[3];      // from the input of an output's first tap to that of the box's first tap

  Box() = default;

  // Takes the box's digits from `index`.
  DEVICE Box(const Tiling& tiling, const Taps (&taps)[3], int& index) {
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const TiledAxis& t = tiling.axis[a];
      int along = take(index, t.boxes), first = take(along, t.box_step), step = t.box_step.value;
      first += along * int(t.box_size) * step;
      int left = int(taps[a].count) - first;
      count[a] = left > 0 ? smaller((left + step - 1) / t.box_step, int(t.box_size)) : 0;
      first_tap[a] = taps[a].first + first * t.axis.tap_step.value;
      reach[a] = first * t.axis.input_step;
    }
  }

  DEVICE int taps() const { return count[0] * count[1] * count[2]; }

  // The number of tap `middle` of the SLIDE along the middle axis, where `rest` counts all else.
  DEVICE int sliding_tap(u32 rest, int middle) const {
    u32 width = count[2];
    return SLIDE > 1 ? (rest / width * SLIDE + middle) * width + rest % width : rest;
  }

  struct Tap {
    int cell;    // how far its inputs lie from those of the first tap
    i64 weight;  // its offset in the filter
  };

  // Takes a tap's digits from `index`.
  DEVICE Tap take_tap(const Tiling& tiling, int& index) const {
    Tap tap = {0, 0};
    int pitch = 1;
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      const TiledAxis& t = tiling.axis[a];
      const PatchAxis& input = tiling.input.axis[a + 1];
      int j = u32(index) % u32(count[a]);
      index = u32(index) / u32(count[a]);
      tap.weight += (first_tap[a] + j * t.box_step.value * t.axis.tap_step.value) * t.axis.w_stride;
      int run = HAS_RUNS ? take(j, t.runs) : 0;
      tap.cell += (run * int(input.length.value) + j * int(t.shift)) * pitch;
      pitch *= int(input.cells.value);
    }
    return tap;
  }
};
