// A correlation as the product of band.cuh. A warp sums ROW_TILES x COLUMN_TILES mma tiles of one
// group, eight entries a step. It reads the band straight from w, which band_pack.cu has made.
#include "band.cuh"
#include "sums.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;  // its w is the dense copy of the filters
  Tiles tiles;
  SmallDivisor tile_warps;  // groups come last
  Count steps, entries;     // in a chunk; and where their table is, after the buffers
};

constexpr int PLANES = (COLUMN_TILES - 1) * SLIDE_STEP + SLIDES;
constexpr int SLIDE_UNITS = ROW_TILES * Format::PLANES * 32;
// One turn of the main loop is TURN_STEPS steps, which overlap if they all are WHOLE_TURNS.
constexpr int TURN = TURN_STEPS * SLIDES;
using WarpSums = Sums<Sum, ROW_TILES * COLUMN_TILES * 4>;

// The band's fragments for one slide.
struct Fragments {
  RowFragment words[ROW_TILES];

  DEVICE void load(const BandUnit* band, int slide) {
#pragma unroll
    for (int i = 0; i < ROW_TILES * Format::PLANES; ++i)
      load_global<sizeof(BandUnit)>(band + slide * SLIDE_UNITS + i * 32,
                                    words[i / Format::PLANES][i % Format::PLANES]);
  }
};

// `ahead` holds the first fragments of the band. Both it and `table` are read past their ends.
DEVICE void take_steps(const Params& p, WarpSums& sums, Fragments (&ahead)[AHEAD],
                       const BandUnit* band, int corner, int table) {
  auto entries = load_shared<Pack<int, 2>>(table);
#pragma unroll 1
  for (int step = 0; step < p.steps; step += TURN_STEPS, band += TURN * SLIDE_UNITS) {
    ColumnFragment planes[PLANES];
    int corners[2 * COLUMN_OCTETS];
#pragma unroll
    for (int n = 0; n < TURN; ++n) {
      int slide = n % SLIDES;
      if (slide == 0) {
#pragma unroll
        for (int k = 0; k < 2 * COLUMN_OCTETS; ++k)
          corners[k] = opaque(corner + entries.at[k / COLUMN_OCTETS] +
                              k % COLUMN_OCTETS * p.tiles.lane[1].input);
        entries = load_shared<Pack<int, 2>>(table += 32);
      }
      if (WHOLE_TURNS || n == 0 || step + n < p.steps)
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j) {
          int plane = j * SLIDE_STEP + slide, offset = p.tiles.column[plane].input;
          if (slide < SLIDE_STEP || j == COLUMN_TILES - 1) {
            Word words[2 * COLUMN_OCTETS];
#pragma unroll
            for (int k = 0; k < 2 * COLUMN_OCTETS; ++k)
              words[k] = load_shared<Word>(corners[k] + offset);
            encode<NARROW, false>(words, planes[plane]);
          }
#pragma unroll
          for (int i = 0; i < ROW_TILES; ++i)
            multiply(sums.fresh + (i * COLUMN_TILES + j) * 4, ahead[n % AHEAD].words[i],
                     planes[plane]);
        }
      ahead[n % AHEAD].load(band, n + AHEAD < TURN ? n + AHEAD : TURN + n % AHEAD);
      if ((n + 1) % CHAIN_SLIDES == 0 || n == TURN - 1) sums.end_step();
    }
  }
}

// In each mma tile a lane sums two neighbouring rows, for two tiles. This is one of those rows.
DEVICE BandRow row_of_lane(int half) {
  int lane = threadIdx.x % 32;
  return BandRow(half / 2 * 8 * ROW_OCTETS + 2 * (NARROW ? lane % 4 : lane / 4) + half % 2);
}

// Puts a warp's sums into the patch of y, in pairs where those are neighbours.
enum Pairs { NO_PAIRS, ROW_PAIRS, TILE_PAIRS };

DEVICE void spill(const Params& p, const WarpSums& sums, const OutputMover& output, int group,
                  int corner) {
  int lane = threadIdx.x % 32, right = p.tiles.lane[1].output;
  corner += p.tiles.lane[2 * (NARROW ? lane / 4 : lane % 4)].output;
#pragma unroll
  for (int half = 0; half < 2 * ROW_TILES; half += PAIRS == ROW_PAIRS ? 2 : 1) {
    BandRow row = row_of_lane(half);
    if (!row.exists) break;
    int place = opaque(row.address(output, group) + corner);
#pragma unroll
    for (int j = 0; j < 2 * COLUMN_TILES; j += PAIRS == TILE_PAIRS ? 2 : 1) {
      int i = (half / 2 * COLUMN_TILES + j / 2) * 4 + sum_index(half % 2, j % 2);
      constexpr int N = PAIRS == NO_PAIRS ? 1 : 2;
      Pack<OutputCell, N> cells;
      for (int k = 0; k < N; ++k)
        cells.at[k] =
            convert<OutputCell>(sums[i + k * sum_index(PAIRS == ROW_PAIRS, PAIRS == TILE_PAIRS)]);
      store_shared(opaque(place + j % 2 * right) + p.tiles.column[j / 2].output, cells);
    }
  }
}

// The plain sum of one output, from global memory.
DEVICE Sum plain_sum(const Block& block, const X* x, const W* w, const Index (&at)[DIMENSIONS]) {
  const Tiling& t = block.tiling;
  const Side* side = t.input.side;
  Output o(at[DEPTH] % Depth::TILE, at[HEIGHT] % Height::TILE, at[WIDTH] % Width::TILE);
  Index corner[3] = {at[DEPTH] / Depth::TILE * Depth::STEP,
                     at[HEIGHT] / Height::TILE * Height::STEP,
                     at[WIDTH] / Width::TILE * Width::STEP};
  x = plus_bytes(
      x, t.input.offset + at[SAMPLE] * side[SAMPLE].stride + at[GROUP] * side[GROUP].stride);
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < block.channels() * TAPS && sum == sum; ++i) {
    Tap tap(i % TAPS);
    int cells[3] = {Depth::cell(o.z, tap.z), Height::cell(o.y, tap.y), Width::cell(o.x, tap.x)};
    if (cells[0] < 0 || cells[1] < 0 || cells[2] < 0) continue;
    i64 offset = i / TAPS * side[CHANNEL].stride;
    bool inside = true;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const Side& s = side[DEPTH + a];
      Index cell = s.first + corner[a] + cells[a];
      if (EXTENDED) cell = source_of(t.edges.boundary, s.size, cell);
      inside &= within(cell, s.size), offset += cell * s.stride;
    }
    Value input = inside ? convert<Value>(*plus_bytes(x, offset)) : t.edges.fill<Value>();
    sum += double(input) * convert<double>(w[t.w.at(at[CHANNEL], at[GROUP], i / TAPS, tap)]);
  }
  return sum;
}

// NaN and infinity also meet the band's zeros, and so spoil outputs that they do not reach. A
// finite sum met neither; the others are computed again.
DEVICE void repair(const Block& block, const OutputMover& output, const Digits& digits, const X* x,
                   const W* w, const Bias* bias) {
#pragma unroll 1
  for (u32 i = threadIdx.x;; i += block.tiling.threads) {
    u32 rest = i;
    int in[DIMENSIONS];
    Index at[DIMENSIONS];
    bool inside = true;
#pragma unroll
    for (int d = WIDTH; d >= 0; --d) {
      in[d] = rest % output.cells(d), rest /= output.cells(d);
      at[d] = output.origin(d, digits) + in[d];
      inside &= at[d] < output.patch.side[d].size;
    }
    if (rest > 0) break;
    auto& sum = shared_at<OutputCell>(output.address(in[0], in[1], in[2], in[3], in[4], in[5]));
    if (inside && !isfinite(convert<Sum>(sum)))
      sum = convert<OutputCell>(plain_sum(block, x, w, at) +
                                block.bias_of(bias, in[GROUP], in[CHANNEL]));
  }
  __syncthreads();
}

KERNEL(band_correlate, THREAD_BOUND, 1) {
  const Tiling& t = p.tiling;
  Block block(t);
  int lane = threadIdx.x % 32, group = threadIdx.x / 32, steps = p.steps;
  const Offsets& warp = p.tiles.warp[take(group, p.tile_warps)];
  // A lane's two entries of a step are neighbours in this table.
#pragma unroll 1
  for (int i = threadIdx.x; i < 8 * steps; i += t.threads)
    shared_at<int>(block.base + p.entries + (i / 8 * 8 + i % 4 * 2 + i / 4 % 2) * 4) =
        Entry(i, t.chunk.value).address(block.input, 0);

  int corner = opaque(block.input.offset(GROUP, group) +
                      int(warp.input + p.tiles.lane[lane / 4 * COLUMN_OCTETS].input));
  int table = opaque(block.base + int(p.entries) + lane % 4 * 8);
  i64 bands = smaller<Index>(block.first_group() + group, block.groups() - 1);
  bands = (bands * t.patches[CHANNEL].value + block.filter_block) * t.chunks.value;
  const BandUnit* band =
      reinterpret_cast<const BandUnit*>(w) + bands * steps * SLIDES * SLIDE_UNITS + lane;
  auto band_of = [&](Stage stage) { return band + stage.chunk * steps * (SLIDES * SLIDE_UNITS); };

  Value starts[2 * ROW_TILES];
#pragma unroll
  for (int half = 0; half < 2 * ROW_TILES; ++half)
    starts[half] = block.bias_of(bias, group, row_of_lane(half).filter);
  WarpSums sums;
  auto restart = [&] {
#pragma unroll
    for (int i = 0; i < ROW_TILES * COLUMN_TILES * 4; ++i)
      sums.start(i, starts[i / (4 * COLUMN_TILES) * 2 + (NARROW ? i % 2 : i % 4 / 2)]);
  };
  if (STARTS_ONCE) restart();

  Fragments ahead[AHEAD];
  auto prepare = [&](Stage stage) {
#pragma unroll
    for (int n = 0; n < AHEAD; ++n) ahead[n].load(band_of(stage), n);
  };
  block.for_each_stage(x, w, prepare, [&](Stage stage) {
    if (!STARTS_ONCE && block.starts_patch(stage)) restart();
    take_steps(p, sums, ahead, band_of(stage), corner + stage.buffer, table);
    if (!block.ends_patch(stage)) return;
    block.write_patch(y, p.scalars, stage, [&](const OutputMover& output, const Digits& digits) {
      spill(p, sums, output, group, warp.output);
      // What is not finite in a window spoils every row of its tile, so any one row shows it.
      Sum all = 0;
#pragma unroll
      for (int j = 0; j < COLUMN_TILES; ++j) all += sums[4 * j] + sums[4 * j + sum_index(0, 1)];
      if (__syncthreads_or(!isfinite(all))) repair(block, output, digits, x, w, bias);
    });
  });
}
