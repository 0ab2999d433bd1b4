// A correlation as the product of band.cuh. A warp sums 16 * ROW_TILES rows of one group for
// 8 * COLUMN_TILES tiles, eight entries a step. It reads the band straight from band_pack.cu's w.
#include "band.cuh"
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;  // its w is the dense copy of the filters
  Tiles tiles;
  SmallDivisor tile_warps;  // groups come last
  Count steps, entries;     // in a chunk; and where their offsets are in shared memory
};

constexpr int SUMS = ROW_TILES * COLUMN_TILES * 4, STEP_UNITS = ROW_TILES * Format::PLANES * 32;

struct BandStep {
  u32 words[ROW_TILES][Format::PLANES][4];

  DEVICE void load(const Unit* band, int step, int steps) {
#pragma unroll
    for (int i = 0; i < ROW_TILES * Format::PLANES; ++i)
      load_if<16>(true, i64(band + smaller(step, steps - 1) * STEP_UNITS + i * 32),
                  words[i / Format::PLANES][i % Format::PLANES]);
  }
};

DEVICE void take_step(const Params& p, Sum* sums, const BandStep& band, int corner, int table,
                      int step) {
  auto entries = load_shared<Pack<int, 2>>(table + step * 32);
  int near = corner + entries.at[0], far = corner + entries.at[1];
#pragma unroll
  for (int j = 0; j < COLUMN_TILES; ++j) {
    int octet = p.tiles.octet[j].input;
    Word words[2] = {load_shared<Word>(near + octet), load_shared<Word>(far + octet)};
    u32 windows[Format::PLANES][2];
    encode<false, false>(words, windows);
#pragma unroll
    for (int i = 0; i < ROW_TILES; ++i)
      Format::multiply(sums + (i * COLUMN_TILES + j) * 4, band.words[i], windows);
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
DEVICE void repair(const Block& block, const X* x, const W* w, const Bias* bias) {
  const OutputMover& output = block.output;
#pragma unroll 1
  for (u32 i = threadIdx.x;; i += block.tiling.threads) {
    u32 rest = i;
    int in[DIMENSIONS];
    Index at[DIMENSIONS];
    bool inside = true;
#pragma unroll
    for (int d = WIDTH; d >= 0; --d) {
      in[d] = rest % output.cells(d), rest /= output.cells(d);
      at[d] = output.origin(d, block.of_output) + in[d];
      inside &= at[d] < output.patch.side[d].size;
    }
    if (rest > 0) break;
    Sum& sum = shared_at<Sum>(output.address(in[0], in[1], in[2], in[3], in[4], in[5]));
    if (inside && !isfinite(sum))
      sum = plain_sum(block, x, w, at) + block.bias_of(bias, in[GROUP], in[CHANNEL]);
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
        address_of_entry(block.input, 0, i, t.chunk.value);

  int corner =
      opaque(block.input.offset(GROUP, group) + int(warp.input + p.tiles.lane[lane / 4].input));
  int table = opaque(block.base + int(p.entries) + lane % 4 * 8);
  i64 bands = smaller<Index>(block.first_group() + group, block.groups() - 1);
  bands = (bands * t.patches[CHANNEL].value + block.of_output[CHANNEL]) * t.chunks.value;
  const Unit* band = reinterpret_cast<const Unit*>(w) + bands * steps * STEP_UNITS + lane;
  Sums<Sum, SUMS> sums;
  BandStep even, odd;  // each is loaded two steps ahead
  block.for_each_chunk(
      x, [&] { even.load(band, 0, steps), odd.load(band, 1, steps); },
      [&] {
#pragma unroll 1
        for (int step = 0; step < steps; step += 2) {
          take_step(p, sums.fresh, even, corner, table, step);
          even.load(band, step + 2, steps);
          if (step + 1 < steps) take_step(p, sums.fresh, odd, corner, table, step + 1);
          odd.load(band, step + 3, steps);
          sums.end_step();
        }
        band += steps * STEP_UNITS;
      });

  int left = warp.output + p.tiles.lane[lane % 4 * 2].output, right = p.tiles.lane[1].output;
#pragma unroll
  for (int half = 0; half < 2 * ROW_TILES; ++half) {
    int row = half * 8 + lane / 4, place = address_of_row(block.output, group, row) + left;
    if (row >= t.filters.value * TILE) break;
    Value offset = block.bias_of(bias, group, row / TILE);
#pragma unroll
    for (int j = 0; j < 2 * COLUMN_TILES; ++j)
      shared_at<Sum>(place + j % 2 * right + p.tiles.octet[j / 2].output) =
          sums[(half / 2 * COLUMN_TILES + j / 2) * 4 + half % 2 * 2 + j % 2] + offset;
  }
  if (any_not_finite<SUMS>(sums)) repair(block, x, w, bias);
  block.output.store(y, block.of_output, p.scalars);
}
