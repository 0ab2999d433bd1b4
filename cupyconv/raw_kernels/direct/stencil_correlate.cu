// A correlation on the ordinary arithmetic units, in any type.
// A thread sums one tile for FILTERS filters in registers. A *step* is one box of one channel.
#include "stencil.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
  SmallDivisor tiles[4], filter_lanes;  // the threads of a block, with the groups
  Divisor channels;
  Count weights, lane_pitch;  // in shared memory, after the buffers
};

// Real filters stay real under complex data, which halves the products.
using Weight = Either<is_complex<W>, Value, RealOf<Value>>;
using Wide = Either<is_complex<Value>, Complex<double>, double>;
using TileSums = Sums<Value, FILTERS * TILE, Either<LONG_SUM, Wide, Value>>;

constexpr int PER_LOAD = 16 / sizeof(Weight);
constexpr int ROW_PITCH = (Width::BOX * FILTERS + PER_LOAD - 1) / PER_LOAD * 16;
constexpr int BOX_PITCH = Depth::BOX * Height::BOX * ROW_PITCH;

template <class T>
DEVICE T prepared(T weight) {
  if constexpr (ORDER == NDIMAGE) return kept(weight);
  else return conjugate_if<CONJUGATE_W>(weight);
}

// In shared memory they are [group][filter lane][channel][box][tap][filter].
DEVICE void load_weights(const Params& p, const Block& block, const W* w) {
  const Tiling& t = p.tiling;
  int count = t.groups.value * p.filter_lanes.value * p.channels.value * TAPS;
#pragma unroll(FILTERS > 2 ? 1 : 2)
  for (int i = threadIdx.x; i < count; i += t.threads) {
    Tap tap(u32(i) % TAPS);
    int lane = u32(i) / TAPS, channel = InputMover::uses(CHANNEL) ? take(lane, p.channels) : 0;
    int group = lane, filter = OutputMover::uses(CHANNEL) ? take(group, p.filter_lanes) : 0;
    Index g = block.first_group() + group;
    Index f = block.first_filter() + filter * FILTERS;
    BoxNumber box(tap.z / Depth::BOX, tap.y / Height::BOX, tap.x / Width::BOX);
    BoxTap in_box(tap.z % Depth::BOX, tap.y % Height::BOX, tap.x % Width::BOX);
    const W* from = w + t.w.at(f, g, channel, tap);
    Weight* to = &shared_at<Weight>(block.base + p.weights + lane * p.lane_pitch +
                                    (channel * BOXES + box.index()) * BOX_PITCH +
                                    in_box.index() / Width::BOX * ROW_PITCH);
    W weights[FILTERS];
#pragma unroll
    for (int j = 0; j < FILTERS; ++j)
      weights[j] = load(from + j * t.w.view.outer, g < block.groups() && f + j < block.filters());
#pragma unroll
    for (int j = 0; j < FILTERS; ++j)
      to[in_box.x * FILTERS + j] = prepared(convert<Weight>(weights[j]));
  }
}

template <int DEPTHS, int HEIGHTS, int WIDTHS>
DEVICE void add_box(TileSums& sums, const Block& block, int window, int weights, BoxNumber box) {
  weights += box.index() * BOX_PITCH;
  Pack<Weight, PER_LOAD> rows[Depth::BOX * Height::BOX][ROW_PITCH / 16];
  auto pair = [&](const Value* cells, Output output, BoxTap tap) {
    int row = tap.index() / Width::BOX;
    // The first outputs are the first to meet each row of taps.
    if (output.z < Depth::PHASES && output.y < Height::PHASES)
#pragma unroll
      for (int i = 0; i * PER_LOAD < WIDTHS * FILTERS; ++i)
        rows[row][i] = load_shared<Pack<Weight, PER_LOAD>>(weights + row * ROW_PITCH + i * 16);
#pragma unroll
    for (int i = 0; i < WIDTHS * FILTERS; ++i) {
      Weight weight = rows[row][i / PER_LOAD].at[i % PER_LOAD];
#pragma unroll
      for (int x = 0; x < Width::TILE; ++x) {
        int cell = Width::cell(x, i / FILTERS);
        if (cell >= 0)
          multiply_add(sums.fresh[i % FILTERS * TILE + output.index() + x], cells[cell], weight);
      }
    }
  };
  for_each_row<DEPTHS, HEIGHTS, WIDTHS>(block.input, window, box, pair);
  sums.end_step();
}

template <int N>
struct Constant {
  static constexpr int VALUE = N;
};

// Calls `then` with the number of taps that a box has along an axis: the last may have fewer.
template <class Line, class Then>
DEVICE void with_size(int box, Then then) {
  constexpr int REST = Line::TAPS % Line::BOX;
  if (REST == 0 || box < Line::TAPS / Line::BOX) then(Constant<Line::BOX>());
  else if constexpr (REST > 0) then(Constant<REST>());
}

DEVICE void add_channel(TileSums& sums, const Block& block, int window, int weights) {
#pragma unroll 1
  for (int i = 0; i < BOXES; ++i) {
    BoxNumber box(i);
    with_size<Depth>(box.z, [&](auto z) {
      with_size<Height>(box.y, [&](auto y) {
        with_size<Width>(box.x, [&](auto x) {
          add_box<decltype(z)::VALUE, decltype(y)::VALUE, decltype(x)::VALUE>(sums, block, window,
                                                                              weights, box);
        });
      });
    });
  }
}

// SciPy's order for a filter that spans one axis. Its box is the whole filter.
template <class T>
DEVICE void add_line(T* sums, const InputMover& input, int window, int weights) {
  constexpr bool UNROLLED = TAPS <= MOST_UNROLLED_LINE;
  auto weight = [&](int tap) {
    return shared_at<T>(weights + tap * (LINE_AXIS < 2 ? ROW_PITCH : sizeof(T)));
  };
  constexpr int HEIGHTS = Height::span(Height::TAPS), ROWS = Depth::span(Depth::TAPS) * HEIGHTS;
  auto row_at = [&](int z, int y) {
    return window + input.offset(DEPTH, z) + input.offset(HEIGHT, y);
  };
  WindowRow<UNROLLED ? Width::TAPS : 1> rows[UNROLLED ? ROWS : 1];
#pragma unroll
  for (int i = 0; i < UNROLLED * ROWS; ++i)
    rows[i].load_needed(input, row_at(i / HEIGHTS, i % HEIGHTS));
  auto add = [&](int symmetry) {
    line_sums<TILE, UNROLLED ? TAPS : 4>(sums, TAPS, symmetry, weight, [&](int i, int t) {
      Output o(i);
      Tap tap(LINE_AXIS == 0 ? t : 0, LINE_AXIS == 1 ? t : 0, LINE_AXIS == 2 ? t : 0);
      int z = Depth::cell(o.z, tap.z), y = Height::cell(o.y, tap.y), x = Width::cell(o.x, tap.x);
      return UNROLLED ? rows[z * HEIGHTS + y].at[x]
                      : convert<T>(load_shared<Cell>(row_at(z, y) + input.offset(WIDTH, x)));
    });
  };
  int symmetry = symmetry_of(TAPS, weight);
  if (symmetry > 0) add(1);
  else if (symmetry < 0) add(-1);
  else add(0);
}

template <class T>
DEVICE void add_chunk(T& sums, const Block& block, Stage stage, int window, int weights) {
  if constexpr (ORDER == NDIMAGE_1D) {
    add_line(sums.fresh, block.input, window, weights);
  } else {
    int first = stage.chunk * block.tiling.chunk.value;
    int count = smaller<Index>(block.tiling.chunk.value, block.channels() - first);
#pragma unroll(TAPS * TILE * FILTERS <= 128 ? 2 : 1)
    for (int c = 0; c < (InputMover::uses(CHANNEL) ? count : 1); ++c)
      add_channel(sums, block, window + block.input.offset(CHANNEL, c),
                  weights + (first + c) * BOXES * BOX_PITCH);
  }
}

// Puts a thread's sums into the patch of y, in the widest pieces that divide its rows.
DEVICE void spill(const TileSums& sums, const OutputMover& output, const Tile& tile, int group,
                  int filter) {
  constexpr int N =
      ACROSS_GROUPS ? 1 : smaller<int>(Width::TILE & -Width::TILE, 16 / sizeof(OutputCell));
#pragma unroll
  for (int f = 0; f < FILTERS; ++f) {
    int corner = tile.outputs(output, group, filter + f);
#pragma unroll
    for (int i = 0; i < TILE; i += N) {
      Output o(i);
      Pack<OutputCell, N> cells;
#pragma unroll
      for (int j = 0; j < N; ++j) cells.at[j] = convert<OutputCell>(sums[f * TILE + i + j]);
      store_shared(corner + output.offset(DEPTH, o.z) + output.offset(HEIGHT, o.y) +
                       output.offset(WIDTH, o.x),
                   cells);
    }
  }
}

KERNEL(stencil_correlate, THREAD_BOUND, 1) {
  Block block(p.tiling);
  int rest = threadIdx.x, group = ACROSS_GROUPS ? take(rest, p.tiling.groups) : 0;
  Tile tile(rest, p.tiles);
  int lane = OutputMover::uses(CHANNEL) ? take(rest, p.filter_lanes) : 0, filter = lane * FILTERS;
  if (!ACROSS_GROUPS) group = take(rest, p.tiling.groups);
  bool active = rest == 0;

  Value starts[FILTERS];
#pragma unroll
  for (int f = 0; f < FILTERS; ++f) starts[f] = block.bias_of(bias, group, filter + f);
  int window = tile.window(block, group, 0);
  int weights = block.base + p.weights + (group * p.filter_lanes.value + lane) * p.lane_pitch;
  TileSums sums;
  auto restart = [&] {
#pragma unroll
    for (int i = 0; i < FILTERS * TILE; ++i) sums.start(i, starts[i / TILE]);
  };
  if (STARTS_ONCE) restart();
  bool has_weights = false;
  auto prepare = [&](Stage) {
    if (!has_weights) load_weights(p, block, w);
    has_weights = true;
  };
  block.for_each_stage(x, w, prepare, [&](Stage stage) {
    if (!STARTS_ONCE && block.starts_patch(stage)) restart();
    if (active) add_chunk(sums, block, stage, window + stage.buffer, weights);
    if (!block.ends_patch(stage)) return;
    block.write_patch(y, p.scalars, stage, [&](const OutputMover& output, const Digits&) {
      if (active) spill(sums, output, tile, group, filter);
      __syncthreads();
    });
  });
}
