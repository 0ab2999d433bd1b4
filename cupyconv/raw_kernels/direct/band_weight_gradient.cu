// A weight gradient as the transpose of band.cuh's product. Here w is dy, and y is dw.
//   band[row, entry] = sum over tiles of  dy[row, tile] * windows[entry, tile]
// A weight's gradient is then the sum of the places where the band would hold that weight.
// A warp sums ROW_TILES x COLUMN_TILES mma tiles of one group, for every slide. One mma takes eight
// words of tiles, and a step takes RUN of those that are neighbours.
#include "band.cuh"
#include "sums.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
  Tiles tiles;
  Offsets step[MOST_STEPS];
  SmallDivisor tile_warps, entry_warps;  // groups come last
  Count steps, pitch;                    // in a patch; and of the final sums' rows, in elements
};

constexpr int PLANES = (RUN - 1) * SLIDE_STEP + SLIDES,
              SUMS = ROW_TILES * SLIDES * COLUMN_TILES * 4;
constexpr int ENTRIES = 8 * COLUMN_OCTETS * COLUMN_TILES;  // of a warp
using WarpSums = Sums<Sum, SUMS>;

// Where this lane's first cells are.
struct Corners {
  int rows[ROW_TILES * ROW_OCTETS], entries[COLUMN_TILES * COLUMN_OCTETS];
};

// How a lane finds the words of a fragment: cell by cell, whole where two tiles are neighbours, or
// by transposing matrices where the eight rows or entries of an octet are.
enum Gather { BY_CELLS, BY_WORDS, BY_MATRICES };

// What this lane addresses in octet i of an operand: a row or an entry, and a tile.
template <int HOW, int OCTETS>
struct Addressed {
  int line, tile;

  DEVICE explicit Addressed(int i) {
    int lane = threadIdx.x % 32;
    line = HOW == BY_MATRICES ? 8 * (i + lane / 8 % OCTETS) : 8 * i + lane / 4;
    tile = HOW == BY_MATRICES ? lane % 8 + lane / (8 * OCTETS) % 2 * 8 : lane % 4 * PAIR;
  }
};

// Gathers a fragment from the `corners` of its octets. Matrices need only the first.
template <int Offsets::* PATCH, int HOW, int WORDS>
DEVICE void gather(const Params& p, const int* corners, int buffer, int step, int column,
                   u32 (&fragment)[Format::PLANES][WORDS]) {
  constexpr int OCTETS = WORDS / 2;
  Word words[WORDS];
#pragma unroll
  for (int k = 0; k < (HOW == BY_MATRICES ? 1 : WORDS); ++k) {
    auto address = [&](int cell) {
      int corner = corners[k % OCTETS];
      int moving = buffer + p.step[step].*PATCH + p.tiles.lane[k / OCTETS * 4 * PAIR + cell].*PATCH;
      // One addend has to be the same for the whole warp, to come free with the load.
      return PLANES > 1 ? opaque(corner + moving) + p.tiles.column[column].*PATCH : corner + moving;
    };
    if constexpr (HOW == BY_MATRICES) return load_matrices<WORDS, true>(fragment[0], address(0));
    else if constexpr (HOW == BY_WORDS) words[k] = load_shared<Word>(address(0));
    else words[k] = {{load_shared<Cell>(address(0)), load_shared<Cell>(address(1))}};
  }
  encode<OCTETS == 2, false>(words, fragment);
}

DEVICE void take_steps(const Params& p, WarpSums& sums, const Corners& at, int buffer) {
#pragma unroll(SUMS* RUN > 64 ? 1 : 2)
  for (int step = 0; step < p.steps; ++step) {
    RowFragment dy[RUN][ROW_TILES];
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      int newest = plane / SLIDE_STEP;
      if (plane % SLIDE_STEP == 0 && newest < RUN)
#pragma unroll
        for (int i = 0; i < ROW_TILES; ++i)
          gather<&Offsets::output, DY_GATHER>(p, at.rows + i * ROW_OCTETS, buffer, step, newest,
                                              dy[newest][i]);
#pragma unroll
      for (int c = 0; c < COLUMN_TILES; ++c) {
        ColumnFragment windows;
        gather<&Offsets::input, X_GATHER>(p, at.entries + c * COLUMN_OCTETS, buffer, step, plane,
                                          windows);
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
          int slide = plane - j * SLIDE_STEP;
          if (slide >= 0 && slide < SLIDES)
#pragma unroll
            for (int i = 0; i < ROW_TILES; ++i)
              multiply(sums.fresh + ((i * SLIDES + slide) * COLUMN_TILES + c) * 4, dy[j][i],
                       windows);
        }
      }
    }
    sums.end_step();
  }
}

DEVICE void halve_patches(const Block& block, Stage stage) {
#pragma unroll 1
  for (int i = 4 * threadIdx.x; i < block.tiling.input.table; i += 4 * block.tiling.threads)
    shared_at<float>(block.base + stage.buffer + i) *= 0.5f;
  __syncthreads();
}

DEVICE bool are_finite(const WarpSums& sums) {
  Sum all[4] = {};
#pragma unroll
  for (int i = 0; i < SUMS; ++i) all[i % 4] += sums[i];
  return isfinite(all[0] + all[1] + all[2] + all[3]);
}

// Adds the gradients of one weight of TOGETHER filters, from a warp's sums as [row][slide][entry].
DEVICE void add_diagonals(const Params& p, Sum* totals, const Sum* band, int filter, int channel,
                          Tap tap) {
  Sum sums[TOGETHER] = {};
#pragma unroll
  for (int i = 0; i < TILE; ++i) {
    Output o(i);
    u32 z = Depth::cell(o.z, tap.z), y = Height::cell(o.y, tap.y), x = Width::cell(o.x, tap.x);
    int point = WindowPoint(Depths::entry(z), Heights::entry(y), Widths::entry(x)).index();
    int entry = CHANNELS_INNER ? point * p.tiling.chunk.value + channel : channel * WINDOW + point;
    int slide = (SLIDE_AXIS == 0 ? z : y) % SLIDES,
        row = FILTERS_INNER ? i * FILTERS + filter : filter * TILE + i;
    const Sum* first = band + row * p.pitch + slide * p.entry_warps.value * ENTRIES + entry;
#pragma unroll
    for (int j = 0; j < TOGETHER; ++j) sums[j] += first[j * (FILTERS_INNER ? 1 : TILE) * p.pitch];
  }
#pragma unroll
  for (int j = 0; j < TOGETHER; ++j) totals[j] += sums[j];
}

KERNEL(band_weight_gradient, THREAD_BOUND, 1) {
  const Tiling& t = p.tiling;
  Block block(t);
  int lane = threadIdx.x % 32, group = threadIdx.x / 32, tile_warp = take(group, p.tile_warps);
  int first_entry = take(group, p.entry_warps) * ENTRIES;
  const Offsets& warp = p.tiles.warp[tile_warp];
  Corners at;
#pragma unroll
  for (int i = 0; i < ROW_TILES * ROW_OCTETS; ++i) {
    Addressed<DY_GATHER, ROW_OCTETS> mine(i);
    int tile = warp.output + p.tiles.lane[mine.tile].output;
    at.rows[i] = opaque(BandRow(mine.line).address(block.output, group) + tile);
  }
#pragma unroll
  for (int c = 0; c < ENTRIES / 8; ++c) {
    Addressed<X_GATHER, COLUMN_OCTETS> mine(c);
    Entry entry(first_entry + mine.line, t.chunk.value);
    int tile = warp.input + p.tiles.lane[mine.tile].input;
    at.entries[c] = opaque(entry.address(block.input, group) + tile);
  }

  // The largest floats overflow as they are split. A block that may have met one starts again.
  constexpr bool SPLITS = same<Format, SplitFloat>;
  WarpSums sums;
  bool halved = false;
#pragma unroll 1
  for (;; halved = true, sums = {}) {
    block.for_each_stage(
        x, w, [](Stage) {},
        [&](Stage stage) {
          if (SPLITS && halved) halve_patches(block, stage);
          take_steps(p, sums, at, stage.buffer);
        });
    if (!SPLITS || halved || !__syncthreads_or(!are_finite(sums))) break;
  }

  __syncthreads();
  Sum* bands = &shared_at<Sum>(block.base);  // one for each group and tile warp
  int pitch = p.pitch, band_pitch = 8 * ROW_OCTETS * ROW_TILES * pitch,
      tile_warps = p.tile_warps.value;
  Sum* corner = bands + (group * tile_warps + tile_warp) * band_pitch + first_entry;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    int left = lane / 4 + i % 4 / 2 * 8, right = lane % 4 * 2 + i % 2;  // within the mma tile
    int row = i / (4 * COLUMN_TILES * SLIDES) * 8 * ROW_OCTETS + (NARROW ? right : left);
    int entry = i / 4 % COLUMN_TILES * 8 * COLUMN_OCTETS + (NARROW ? left : right);
    int slide = i / (4 * COLUMN_TILES) % SLIDES;
    corner[row * pitch + slide * p.entry_warps.value * ENTRIES + entry] = sums[i];
  }
  __syncthreads();

  auto add = [&](Sum* totals, int group, int filter, int channel, Tap tap) {
#pragma unroll 1
    for (int k = 0; k < tile_warps; ++k)
      add_diagonals(p, totals, bands + (group * tile_warps + k) * band_pitch, filter, channel, tap);
#pragma unroll
    for (int j = 0; j < TOGETHER; ++j) totals[j] *= halved ? 4 : 1;
  };
  block.write_weights<TOGETHER>(y, p.scalars, add);
}
