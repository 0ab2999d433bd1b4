// Writes the correlation's sums straight from registers. Rows and columns have been dealt out so
// that each lane holds neighbours in y.
#pragma once
#include "tap_walk.cuh"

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
    for (int t = 0; t < TILES; ++t) height += exists(offset[0]) && t * outputs < left;
  }
};

// A lane holds ROW_GROUP neighbouring filters of every 4 * ROW_GROUP; see pack.cu. With its two
// columns they make the values of a *cluster*, which are numbered here in the order of y.
struct ClusterValue {
  static constexpr int COUNT = 2 * MERGED_PHASES * ROW_GROUP;
  int filter, phase, column;

  DEVICE constexpr ClusterValue(int i)
      : filter(ROWS_FASTEST ? i % ROW_GROUP : i / (2 * MERGED_PHASES)),
        phase((ROWS_FASTEST ? i / ROW_GROUP : i) % MERGED_PHASES),
        column((ROWS_FASTEST ? i / ROW_GROUP : i) / MERGED_PHASES % 2) {}

  DEVICE Sum in(const Sums& sums, int tile, int group) const {
    int first = tile * TILE_SUMS + phase * FILTERS / 2 + group * 2 * ROW_GROUP + filter / 2 * 4 +
                filter % 2;
    Sum own = sums.recent[first + 2 * column];
    if (!PAIRED) return own;
    Sum other = sums.recent[first + 2 - 2 * column];
    return lane_id() & 16 ? other : own;
  }
};

template <bool KEEPS_OLD>
DEVICE void write_sums(const Params& p, const Job& job, const Sums& sums, const Bias* bias, Y* y) {
  bool reversed = PAIRED && lane_id() & 16;
  const Column columns[2] = {{p, job, reversed}, {p, job, !reversed}};
#pragma unroll
  for (int group = 0; group < FILTERS / (4 * ROW_GROUP); ++group) {
    int first = (4 * group + lane_id() % 4) * ROW_GROUP, filters = job.filters(p) - first;
    Y* top = job.corner(p, y) + first * p.y.channel;
    Value biases[ROW_GROUP];
#pragma unroll
    for (int f = 0; f < ROW_GROUP; ++f)
      biases[f] = job.bias_of(p, f < filters ? bias : nullptr, first + f);
#pragma unroll
    for (int t = 0; t < TILES; ++t)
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
            return v.in(sums, t, group) + biases[v.filter];
          });
  }
}
