// Corr3dMM and its input gradient, as an implicit GEMM with no column buffer.
//   y[n,g,f,o] = sum over t, c of  w[g,f,c,t] * x[n,g,c, input(o,t)]
// This is what the kernels in mma/ and wgmma/ share. Each defines its `Layout` first.
//
// A *job* is ROWS filters and one tile of outputs. A *stage* is some chunks of channels and one box
// of taps: that input patch and those packed filters, and one step for each chunk and tap.
// A tile lies in one output phase, so a strided input gradient never meets an inserted zero.
// Where the last axis has two phases, the planner may make them MERGED_PHASES rows of one tile,
// with one patch and contiguous stores. On mma.sync both have to read the same inputs.
#pragma once
#include "epilogue.cuh"
#include "stager.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;  // its w_stride counts taps of the packed filter
  Divisor row_blocks, groups, stages_per_box;
  Count stages, stages_per_split, filters, channels, taps;
  i64 split_stride, phase_stride, writes_vectors;
  View x, y, bias;
  Layout layout;

  DEVICE int chunks_per_stage() const { return tiling.input.chunks.value; }
  DEVICE int chunks() const { return (channels + CHUNK - 1) / CHUNK; }
};

// Merged phases are rows of the tile, but neighbouring columns of y.
constexpr int ROWS_PER_FILTER = PARTS * MERGED_PHASES, FILTERS = ROWS / ROWS_PER_FILTER;
constexpr int PACKED_TAP = SLICES * (WGMMA ? FILTERS : ROWS);  // units

using Input = Stager<X, X_ACCESS, X_DEPTH, X_ROUNDS, X_RAGGED>;

struct Steps {
  int filter[STEP_TABLE];  // for each step of a stage, its place among the packed filters
  int offset[STEP_TABLE];  // and its place in the patch, in bytes
};
static_assert(STEP_TABLE <= STAGERS);

struct Job {
  Index first_output[4];
  int row_block, group, split;

  DEVICE Job(const Params& p, int index) {
    row_block = take(index, p.row_blocks);
    take_tile(p.tiling, index, first_output);
    group = take(index, p.groups), split = index;
  }

  DEVICE int first_stage(const Params& p) const { return split * p.stages_per_split; }
  DEVICE int end_stage(const Params& p) const {
    return smaller<int>(p.stages, first_stage(p) + p.stages_per_split);
  }

  // Fills the tables for a box, and returns how many of its taps reach this tile.
  DEVICE int open_box(const Params& p, int index, Input& input, i64* table, Steps& steps) const {
    const Tiling& tiling = p.tiling;
    Taps taps[3];
    for (int a = 0; a < 3; ++a)
      taps[a] = taps_of<UPSAMPLED>(tiling.axis[a].axis, first_output[a + 1]);
    Box box(tiling, taps, index);
    if (box.taps() == 0) return 0;
    Index origin[4] = {first_output[0]};
    for (int a = 0; a < 3; ++a) origin[a + 1] = taps[a].input + box.reach[a];
    input.template locate<HAS_RUNS, EXTENDED>(origin, tiling.boundary, table, STAGERS / 2);
    if (WGMMA && MERGED_PHASES > 1) box.count[2] = 1;
    int step = stager_id();
    if (step < p.chunks_per_stage() * box.taps()) {
      int chunk = box.sliding_tap(step / SLIDE, step % SLIDE);
      Box::Tap tap = box.take_tap(tiling, chunk);
      steps.filter[step] = chunk * p.taps + tap.weight;
      steps.offset[step] = (chunk * tiling.input.pitch.value + tap.cell) * sizeof(Unit);
    }
    return box.taps();
  }

  // Starts to load the stage that begins with `chunk`.
  DEVICE void start(const Params& p, Input& input, const X* x, int chunk) const {
    input.start(x + p.x.at(0, group, chunk * CHUNK),
                smaller<int>(p.chunks_per_stage() * CHUNK, p.channels - chunk * CHUNK));
  }

  DEVICE const Unit* packed(const Params& p, const W* w, int chunk) const {
    i64 chunks_before = i64(group * p.row_blocks.value + row_block) * p.chunks() + chunk;
    return reinterpret_cast<const Unit*>(w) + chunks_before * p.taps * PACKED_TAP;
  }

  DEVICE int filters(const Params& p) const {
    return smaller(FILTERS, int(p.filters) / MERGED_PHASES - row_block * FILTERS);
  }

  DEVICE Value bias_of(const Params& p, const Bias* bias, int filter) const {
    return bias_at(bias, p.bias.at(0, group, row_block * FILTERS + filter));
  }

  // Gives the offsets in y of a position's MERGED_PHASES columns.
  DEVICE void locate_output(const Params& p, int position, i64* offsets) const {
    i64 offset = offset_of<0, 3, false, false>(p.tiling.output, first_output, CONSTANT, position);
    if (position > 0) offset = NOWHERE;  // what is left is beyond the tile
    for (int phase = 0; phase < MERGED_PHASES; ++phase)
      offsets[phase] = offset + phase * p.phase_stride * i64(sizeof(Y));
  }

  DEVICE Y* corner(const Params& p, Y* y) const {
    return y + p.y.at(0, group, row_block * FILTERS) + split * p.split_stride;
  }
};

// The cell that a column of the block reads at the first tap.
DEVICE int cell_of_column(const Params& p, int column) {
  int limit[4];
  for (int a = 0; a < 4; ++a) limit[a] = p.tiling.output.axis[a].cells.value;
  return p.layout.patch_cell + cell_of_position(p.tiling, column, limit);
}
