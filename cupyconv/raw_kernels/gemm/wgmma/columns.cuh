// Where a consumer's sums lie in the correlation's tile, and how they are written.
//
// A warp's TILES fragments of sixteen columns are stacked along the tile's axis STACK_AXIS. Rows and
// columns are dealt out so that each lane holds neighbours in y, and writes them from its registers.
#pragma once
#include "loop.cuh"
#include "../correlate.cuh"

using Loop = WgmmaLoop<false, SLIDE>;

constexpr bool PAIRED = !ROWS_FASTEST && MERGED_PHASES == 1 && WRITE_WIDTH > 1;

// The position of the first or `second` column of fragment row `row`, at the foot of the stack.
// Where lanes hold pairs, half of them hold theirs reversed, so that ldmatrix still meets all banks.
DEVICE int position_of(const Params& p, int row, bool second) {
  int face = 16 * warp_id() + (PAIRED ? 2 * row + (second ^ row / 4) : row + 8 * second);
  int along = take(face, p.layout.stack_pitch);
  return face * Loop::TILES * int(p.layout.stack_pitch.value) + along;
}

DEVICE void aim_fragments(Loop& loop, const Params& p) {
  int cell = cell_of_column(p, position_of(p, lane_id() % 8, lane_id() & 8));
  int foot = opaque(int((lane_id() / 16 * p.layout.slice_pitch + cell) * sizeof(Unit)));
  int step = STACK_AXIS == 3 ? int(p.layout.stack_pitch.value) : p.tiling.input.columns();
#pragma unroll
  for (int t = 0; t < Loop::TILES + SLIDE - 1; ++t) loop.gathered[t] = foot + t * step * sizeof(Unit);
}

// One of a lane's two columns, up the stack.
struct Column {
  i64 offset[MERGED_PHASES], step;  // in y, in bytes
  int height;                       // the fragments that have an output there

  DEVICE Column(const Params& p, const Job& job, bool second) {
    int position = position_of(p, lane_id() / 4, second);
    job.locate_output(p, position, offset);
    const PatchAxis& axis = p.tiling.output.axis[STACK_AXIS];
    if (STACK_AXIS == 2) take(position, p.tiling.output.axis[3].cells);
    Index left = axis.size - job.first_output[STACK_AXIS] - position % axis.cells * axis.step;
    Index outputs = axis.step * (STACK_AXIS == 3 ? int(p.layout.stack_pitch.value) : 1);
    step = outputs * axis.stride, height = 0;
#pragma unroll
    for (int t = 0; t < Loop::TILES; ++t) height += exists(offset[0]) && t * outputs < left;
  }
};

// A lane holds ROW_GROUP neighbouring rows of every 4 * ROW_GROUP; see pack.cu. With its two columns
// they make the values of a *cluster*, which are numbered here in the order of y.
struct ClusterValue {
  static constexpr int FILTERS = ROW_GROUP / MERGED_PHASES, COUNT = 2 * ROW_GROUP;
  int filter, phase, column;

  DEVICE constexpr ClusterValue(int i)
      : filter(ROWS_FASTEST ? i % FILTERS : i / (2 * MERGED_PHASES)),
        phase((ROWS_FASTEST ? i / FILTERS : i) % MERGED_PHASES),
        column((ROWS_FASTEST ? i / FILTERS : i) / MERGED_PHASES % 2) {}

  DEVICE Sum in(const Loop& loop, int tile, int group) const {
    int row = filter * MERGED_PHASES + phase;
    int first = tile * Loop::TILE_SUMS + group * COUNT + row / 2 * 4 + row % 2;
    Sum own = loop.sums.total(first + 2 * column);
    if (!PAIRED) return own;
    Sum other = loop.sums.total(first + 2 - 2 * column);
    return lane_id() & 16 ? other : own;
  }
};

template <bool KEEPS_OLD>
DEVICE void write_sums(const Params& p, const Job& job, const Loop& loop, const Bias* bias, Y* y) {
  bool reversed = PAIRED && lane_id() & 16;
  const Column columns[2] = {{p, job, reversed}, {p, job, !reversed}};
  constexpr int OWN = ClusterValue::FILTERS;
#pragma unroll
  for (int group = 0; group < FILTERS / (4 * OWN); ++group) {
    int first = (4 * group + lane_id() % 4) * OWN, filters = job.filters(p) - first;
    Y* top = job.corner(p, y) + first * p.y.channel;
    Value biases[OWN];
#pragma unroll
    for (int f = 0; f < OWN; ++f) biases[f] = job.bias_of(p, f < filters ? bias : nullptr, first + f);
#pragma unroll
    for (int t = 0; t < Loop::TILES; ++t)
      write_batch<WRITE_WIDTH, KEEPS_OLD, ClusterValue::COUNT / WRITE_WIDTH>(
          p.scalars,
          [&](int i) {
            ClusterValue v(i * WRITE_WIDTH);
            const Column& column = columns[v.column];
            return Target{
                plus_bytes(top + v.filter * p.y.channel, column.offset[v.phase] + t * column.step),
                t < column.height && v.filter < filters};
          },
          [&](int i, int j) {
            ClusterValue v(i * WRITE_WIDTH + j);
            return v.in(loop, t, group) + biases[v.filter];
          });
  }
}
