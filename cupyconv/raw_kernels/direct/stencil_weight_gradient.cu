// A weight gradient on the ordinary arithmetic units, in any type. Here w is dy, and y is dw.
// A thread sums one box of one channel for FILTERS filters in registers; a *step* is one tile.
// The threads that own the same weights share out the tiles of each patch, and add up at the end.
#include "stencil.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
  SmallDivisor tiles[4];
  SmallDivisor sharers, filter_lanes;  // so many threads own the same weights
};

constexpr int TEAM = ACROSS_GROUPS ? 1 : 8;  // sharers that are neighbours, and add up by shuffles
constexpr int SUMS = BOX * FILTERS, PITCH = SUMS | 1;

template <class T>
DEVICE T from_lane(T value, int lane) {
  if constexpr (is_complex<T>) return {from_lane(value.re, lane), from_lane(value.im, lane)};
  else return __shfl_sync(~0u, value, lane);
}

DEVICE void add_tile(Sums<Value, SUMS>& sums, const Block& block, int window, int outputs,
                     int first_filter, BoxNumber box) {
  Row<Width::TILE> rows[FILTERS * TILE / Width::TILE];
  auto pair = [&](const Value* cells, Output output, BoxTap tap) {
#pragma unroll
    for (int f = 0; f < FILTERS; ++f) {
      int row = outputs + block.output.offset(CHANNEL, first_filter + f) +
                block.output.offset(DEPTH, output.z) + block.output.offset(HEIGHT, output.y);
      Row<Width::TILE>& dy = rows[(f * TILE + output.index()) / Width::TILE];
      // The first taps are the first to meet it.
      dy.load(block.output, row, [&](int) { return tap.index() == 0; });
#pragma unroll
      for (int x = 0; x < Width::TILE; ++x) {
#pragma unroll
        for (int t = 0; t < Width::BOX; ++t)
          multiply_add(sums.fresh[f * BOX + tap.index() + t],
                       conjugate_if<true>(cells[Width::cell(x, t)]), dy.at[x]);
      }
    }
  };
  for_each_row<Depth::BOX, Height::BOX, Width::BOX>(block.input, window, box, pair);
  sums.end_step();
}

KERNEL(stencil_weight_gradient, THREAD_BOUND, 1) {
  const Tiling& t = p.tiling;
  Block block(t);
  int rest = threadIdx.x, group = ACROSS_GROUPS ? take(rest, t.groups) : 0;
  int sharer = take(rest, p.sharers);
  BoxNumber box(u32(rest) % BOXES);
  rest = u32(rest) / BOXES;
  int channel = InputMover::uses(CHANNEL) ? take(rest, t.chunk) : 0;
  int filter = OutputMover::uses(CHANNEL) ? take(rest, p.filter_lanes) * FILTERS : 0;
  if (!ACROSS_GROUPS) group = take(rest, t.groups);
  int tiles = p.tiles[0].value * p.tiles[1].value * p.tiles[2].value * p.tiles[3].value;
  if (rest > 0) tiles = 0;

  Sums<Value, SUMS> sums;
  block.for_each_stage(
      x, w, [](Stage) {},
      [&](Stage stage) {
#pragma unroll 1
        for (int i = sharer; i < tiles; i += p.sharers.value) {
          int index = i;
          Tile tile(index, p.tiles);
          add_tile(sums, block, tile.window(block, group, channel) + stage.buffer,
                   tile.outputs(block.output, group, 0) + stage.buffer, filter, box);
        }
      });

  __syncthreads();
  Value* teams = &shared_at<Value>(block.base);
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    Value sum = sums[i];
#pragma unroll
    for (int bit = 1; bit < TEAM; bit *= 2) sum = sum + from_lane(sum, threadIdx.x % 32 ^ bit);
    if (threadIdx.x % TEAM == 0) teams[threadIdx.x / TEAM * PITCH + i] = sum;
  }
  __syncthreads();

  auto add = [&](Value* totals, int group, int filter, int channel, Tap tap) {
    BoxNumber box(tap.z / Depth::BOX, tap.y / Height::BOX, tap.x / Width::BOX);
    BoxTap in_box(tap.z % Depth::BOX, tap.y % Height::BOX, tap.x % Width::BOX);
    int lane =
        ((ACROSS_GROUPS ? 0 : group) * p.filter_lanes.value + filter / FILTERS) * t.chunk.value +
        channel;
    int count = p.sharers.value / TEAM, step = ACROSS_GROUPS ? int(t.groups.value) : 1;
    int team = (lane * BOXES + box.index()) * count * step + (ACROSS_GROUPS ? group : 0);
    for (int i = 0; i < count; ++i, team += step)
#pragma unroll
      for (int f = 0; f < FILTERS; ++f)
        totals[f] = totals[f] + teams[team * PITCH + f * BOX + in_box.index()];
  };
  block.write_weights<FILTERS>(y, p.scalars, add);
}
