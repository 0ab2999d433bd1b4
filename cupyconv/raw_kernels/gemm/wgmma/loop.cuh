// The wgmma main loop, for all three passes.
//
// wgmma takes one operand from registers. That is the patch, which ldmatrix gathers, so a tile may
// have any shape and a tap is a change of address. So the block's columns are the instruction's
// rows, sixteen for each warp, and the block's ROWS are its columns, read from shared memory.
#pragma once
#include "../sums.cuh"
#include "ring.cuh"

// TRANSPOSED: the sum runs over cells, not over the channels within a cell.
// Step s moves the patch's fragments to `offsets[s * OFFSET_STEP]` bytes.
template <bool TRANSPOSED, int OFFSET_STEP>
class WgmmaLoop {
 public:
  static constexpr int TILES = COLUMN_TILES / 2, TILE_SUMS = ROWS / 2;

  int gathered[TILES];  // this lane's ldmatrix addresses, in bytes from the offsets
  Sums sums;

  DEVICE WgmmaLoop(const Layout& layout, Retired& retired) : sums(retired), layout(layout) {}

  // Multiplies the ring's next stage. This lane's offsets begin at `first_offset`.
  DEVICE void consume(Ring& ring, int first_offset) {
    int steps = ring.wait_until_full();
#ifdef NO_MMA
    steps = 0;
#endif
    Place place = {ring.offsets() + first_offset, shared_address(ring.units()) / 16};
#pragma unroll 1
    for (; steps >= CHAIN; steps -= CHAIN) chain<CHAIN>(place);
    if (TAIL) {
#pragma unroll 1
      for (; CHAIN > 4 && steps >= 4; steps -= 4) chain<4>(place);
      if (steps & 2) chain<2>(place);
      if (steps & 1) chain<1>(place);
    }
    ring.give_back();
    ring.advance();
    sums.retire_if_due();
  }

  // Writes the warp's sums of some rows and tiles, from (0, `first_column`) on.
  template <int ROW_COUNT, int TILE_COUNT, class Tile>
  DEVICE void spill(Tile& tile, int first_column, int first_row = 0, int first_tile = 0) const {
#pragma unroll
    for (int t = 0; t < TILE_COUNT; ++t)
#pragma unroll
      for (int i = 0; i < ROW_COUNT / 2; ++i)
        tile(lane_id() % 4 * 2 + i / 4 * 8 + i % 2,
             first_column + lane_id() / 4 + 16 * t + i % 4 / 2 * 8) =
            sums.total((first_tile + t) * TILE_SUMS + first_row / 2 + i);
  }

 private:
  struct Place {
    const int* offsets;
    u32 unit;  // of the rows' operand
  };

  const Layout& layout;

  // The weight gradient's layout follows its tile, and that of packed filters is fixed.
  DEVICE u32 depth_pitch() const { return TRANSPOSED ? u32(layout.depth_pitch) : ROWS; }
  DEVICE u32 octet_pitch() const { return TRANSPOSED ? u32(layout.octet_pitch) : 8; }
  DEVICE u32 plane_pitch() const { return TRANSPOSED ? u32(layout.plane_pitch) : 2 * ROWS; }
  DEVICE u32 step_pitch() const { return TRANSPOSED ? 2 * depth_pitch() : SLICES * ROWS; }

  DEVICE u64 descriptor(u32 unit) const {
    return u64(octet_pitch()) << 32 | (unit + (depth_pitch() << 16));
  }

  // Issues one plane of LENGTH steps on COUNT tiles. While a batch runs, the next one is gathered.
  template <int LENGTH, int COUNT, int PLANE>
  DEVICE void issue(Sum* into, const int* tiles, const int (&offsets)[LENGTH], u32 unit,
                    bool adds) const {
    using T = Either<PLANE == 0, Operand, Bfloat>;
    int plane = PLANE * 2 * sizeof(Unit) * int(layout.slice_pitch);
#pragma unroll
    for (int first = 0; first < LENGTH * COUNT; first += BATCH_SIZE) {
      u32 a[BATCH_SIZE][4];
#pragma unroll
      for (int k = first; k < smaller(first + BATCH_SIZE, LENGTH * COUNT); ++k)
        load_matrices<4, TRANSPOSED>(a[k - first], tiles[k % COUNT] + offsets[k / COUNT] + plane);
      open_products();
#pragma unroll
      for (int k = first; k < smaller(first + BATCH_SIZE, LENGTH * COUNT); ++k)
        wgmma<T, ROWS, TRANSPOSED && sizeof(Operand) == 2>(
            into + k % COUNT * TILE_SUMS, a[k - first],
            descriptor(unit + PLANE * plane_pitch() + k / COUNT * step_pitch()),
            adds || k >= COUNT);
      close_products();
      wait_for_products<PENDING_BATCHES>();
    }
  }

  template <int COUNT>
  static DEVICE void settle(Sum* into) {
    wait_for_products<0>();
#pragma unroll
    for (int i = 0; i < COUNT * TILE_SUMS; ++i) pin(into[i]);
  }

  // Short chains take a few tiles at a time, which leaves room for a second set of sums. The small
  // products come first, so that they are not cut short by the large ones.
  template <int COUNT, int LENGTH>
  DEVICE void short_chain(int first, const int (&offsets)[LENGTH], u32 unit) {
    Sum fresh[COUNT * TILE_SUMS];
    issue<LENGTH, COUNT, 1>(fresh, gathered + first, offsets, unit, false);
    issue<LENGTH, COUNT, 0>(fresh, gathered + first, offsets, unit, true);
    settle<COUNT>(fresh);
#pragma unroll
    for (int i = 0; i < COUNT * TILE_SUMS; ++i) {
      sums.recent[first * TILE_SUMS + i] += fresh[i];
      pin(sums.recent[first * TILE_SUMS + i]);
    }
  }

  template <int LENGTH>
  DEVICE void chain(Place& place) {
    int offsets[LENGTH];
#pragma unroll
    for (int s = 0; s < LENGTH; ++s) offsets[s] = place.offsets[s * OFFSET_STEP];
    if constexpr (SHORT_CHAINS) {
      constexpr int WHOLE = TILES / AT_ONCE * AT_ONCE;
#pragma unroll
      for (int first = 0; first < WHOLE; first += AT_ONCE)
        short_chain<AT_ONCE>(first, offsets, place.unit);
      if constexpr (WHOLE < TILES) short_chain<TILES - WHOLE>(WHOLE, offsets, place.unit);
    } else {
      issue<LENGTH, TILES, 0>(sums.recent, gathered, offsets, place.unit, true);
      settle<TILES>(sums.recent);
    }
    place.offsets += LENGTH * OFFSET_STEP, place.unit += LENGTH * step_pitch();
    sums.count_chain();
  }
};
