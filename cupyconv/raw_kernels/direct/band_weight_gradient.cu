// A weight gradient as the transpose of band.cuh's product. Here w is dy, and y is dw.
//   band[row, entry] = sum over tiles of  dy[row, tile] * windows[entry, tile]
// A weight's gradient is then the sum of the places where the band would hold that weight.
// A warp sums 16 * ROW_TILES rows and 8 * COLUMN_TILES entries of one group, eight tiles a step.
// The sum runs over tiles, whose cells are not neighbours, so 16-bit cells are held as floats.
#include "band.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
  Tiles tiles;
  SmallDivisor tile_warps, entry_warps;  // groups come last
  Count steps, pitch;                    // in a patch; and of a row of the final sums, in elements
};

constexpr int SUMS = ROW_TILES * COLUMN_TILES * 4;
using WarpSums = Sums<Sum, SUMS>;

// Where this lane's words are, for the first step.
struct Gathers {
  int rows[2 * ROW_TILES], entries[COLUMN_TILES];
};

template <bool EXTREME>
DEVICE void take_steps(const Params& p, WarpSums& sums, const Gathers& at) {
#pragma unroll(EXTREME || SUMS > 64 ? 1 : 2)
  for (int step = 0; step < p.steps; ++step) {
    const Offsets &octet = p.tiles.octet[step], &half = p.tiles.lane[4];
    int near = octet.output, far = near + half.output;
    u32 dy[ROW_TILES][Format::PLANES][4];
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i) {
      int top = at.rows[2 * i], bottom = at.rows[2 * i + 1];
      Word words[4] = {load_shared<Word>(top + near), load_shared<Word>(bottom + near),
                       load_shared<Word>(top + far), load_shared<Word>(bottom + far)};
      encode<true, EXTREME>(words, dy[i]);
    }
    near = octet.input, far = near + half.input;
#pragma unroll
    for (int j = 0; j < COLUMN_TILES; ++j) {
      Word words[2] = {load_shared<Word>(at.entries[j] + near),
                       load_shared<Word>(at.entries[j] + far)};
      u32 windows[Format::PLANES][2];
      encode<false, EXTREME>(words, windows);
#pragma unroll
      for (int i = 0; i < ROW_TILES; ++i)
        Format::multiply(sums.fresh + (i * COLUMN_TILES + j) * 4, dy[i], windows);
    }
    sums.end_step();
  }
}

KERNEL(band_weight_gradient, THREAD_BOUND, 1) {
  const Tiling& t = p.tiling;
  Block block(t);
  int lane = threadIdx.x % 32, group = threadIdx.x / 32, tile_warp = take(group, p.tile_warps);
  int first_entry = take(group, p.entry_warps) * COLUMN_TILES * 8;
  const Offsets &warp = p.tiles.warp[tile_warp], &tile = p.tiles.lane[lane % 4];
  Gathers at;
#pragma unroll
  for (int i = 0; i < 2 * ROW_TILES; ++i) {
    int row = smaller<int>(i * 8 + lane / 4, t.filters.value * TILE - 1);
    at.rows[i] = address_of_row(block.output, group, row) + warp.output + tile.output;
  }
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; ++j)
    at.entries[j] =
        address_of_entry(block.input, group, first_entry + j * 8 + lane / 4, t.chunk.value) +
        warp.input + tile.input;

  // Splitting the largest floats takes care, which a block spends only once it has met one.
  constexpr bool SPLITS = same<Format, SplitFloat>;
  WarpSums sums;
#pragma unroll 1
  for (bool extreme = false;; extreme = true, sums = {}) {
    block.for_each_patch(x, w, [&] {
      if (SPLITS && extreme) take_steps<true>(p, sums, at);
      else take_steps<false>(p, sums, at);
    });
    if (!SPLITS || extreme || !any_not_finite<SUMS>(sums)) break;
  }

  Sum* bands = &shared_at<Sum>(block.base);  // [group][tile warp][row][entry]
  int pitch = p.pitch, warp_pitch = 16 * ROW_TILES * pitch, tile_warps = p.tile_warps.value;
  Sum* corner = bands + (group * tile_warps + tile_warp) * warp_pitch + lane / 4 * pitch +
                first_entry + lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < SUMS; ++i)
    corner[(i / (4 * COLUMN_TILES) * 16 + i % 4 / 2 * 8) * pitch + i / 4 % COLUMN_TILES * 8 +
           i % 2] = sums[i];
  __syncthreads();

  block.write_weights(y, p.scalars, [&](int group, int filter, int channel, Tap tap) {
    AccurateSum<Sum> total;
    const Sum* band =
        bands + group * tile_warps * warp_pitch + filter * TILE * pitch + channel * WINDOW;
#pragma unroll 1
    for (int k = 0; k < tile_warps; ++k, band += warp_pitch) {
      Sum sum = 0;
#pragma unroll
      for (int i = 0; i < TILE; ++i) {
        Output o(i);
        Entry e(Depths::entry(o.z, tap.z), Heights::entry(o.y, tap.y), Widths::entry(o.x, tap.x));
        sum += band[i * pitch + e.index()];
      }
      total.add(sum);
    }
    return total.value();
  });
}
