// The wgmma main loop, for all three passes.
//
// wgmma takes one operand from registers. That is the patch, which ldmatrix gathers, so a tile may
// have any shape and a tap is a change of address. So the block's columns are the instruction's
// rows, sixteen for each warp, and the block's ROWS are its columns, read from shared memory.
#pragma once
#include "../sums.cuh"
#include "ring.cuh"

// TRANSPOSED: the sum runs over cells, not over the channels within a cell.
// Step s moves the patch's fragments to the offset of its slide, which are OFFSET_STEP apart.
// Shared memory is the limit unless there are many rows. So SLIDE neighbouring steps may be a
// *slide*: each moves the fragments on by one, which are then gathered once for all of those steps.
template <bool TRANSPOSED, int OFFSET_STEP>
class WgmmaLoop {
 public:
  static constexpr int TILES = COLUMN_TILES / 2, TILE_SUMS = ROWS / 2;

  int gathered[TILES + SLIDE - 1];  // this lane's ldmatrix addresses, in bytes from the offsets
  Sums sums;

  DEVICE WgmmaLoop(const Layout& layout, Retired& retired) : sums(retired), layout(layout) {}

  // Multiplies the ring's next stage. This lane's offsets begin at `first_offset`.
  DEVICE void consume(Ring& ring, int first_offset) {
    int steps = u32(ring.wait_until_full()) / SLIDE;
#ifdef NO_MMA
    steps = 0;
#endif
    Place place = {ring.offsets() + first_offset, shared_address(ring.units()) / 16};
#pragma unroll 1
    for (; steps >= SLIDES; steps -= SLIDES) chain<SLIDES>(place);
    if (TAIL) {
#pragma unroll 1
      for (; SLIDES > 4 && steps >= 4; steps -= 4) chain<4>(place);
      if (SLIDES > 2 && steps & 2) chain<2>(place);
      if (SLIDES > 1 && steps & 1) chain<1>(place);
    }
    ring.give_back();
    ring.advance();
    sums.retire_if_due();
  }

  // Writes the warp's sums into the block's tile.
  template <class Tile>
  DEVICE void spill(Tile& tile) const {
    int row = lane_id() % 4 * 2, column = first_column_of_warp() + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < SUMS; ++i)
      tile(row + i % TILE_SUMS / 4 * 8 + i % 2, column + i / TILE_SUMS * 16 + i % 4 / 2 * 8) = sums.total(i);
  }

 private:
  static constexpr int SLIDES = CHAIN / SLIDE;  // in a chain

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

  // Takes LENGTH slides on COUNT tiles, gathering PLANES planes from FIRST_PLANE on. It issues
  // `products(tile, fragments, unit, is_first)`. While a batch runs, the next one is gathered.
  template <int LENGTH, int COUNT, int FIRST_PLANE, int PLANES, class Products>
  DEVICE void issue(const int* tiles, const int (&offsets)[LENGTH], u32 unit, Products products) const {
    constexpr int SPAN = COUNT + SLIDE - 1;  // the fragments of a slide
    int plane_bytes = 2 * sizeof(Unit) * int(layout.slice_pitch);
#pragma unroll
    for (int first = 0; first < LENGTH * SPAN; first += BATCH_SIZE) {
      u32 a[BATCH_SIZE][PLANES][4];
#pragma unroll
      for (int k = first; k < smaller(first + BATCH_SIZE, LENGTH * SPAN); ++k)
#pragma unroll
        for (int plane = 0; plane < PLANES; ++plane)
          load_matrices<4, TRANSPOSED>(a[k - first][plane], tiles[k % SPAN] + offsets[k / SPAN] + (FIRST_PLANE + plane) * plane_bytes);
      open_products();
#pragma unroll
      for (int k = first; k < smaller(first + BATCH_SIZE, LENGTH * SPAN); ++k)
#pragma unroll
        for (int j = SLIDE - 1; j >= 0; --j) {
          int tile = k % SPAN - j, step = k / SPAN * SLIDE + j;
          if (0 <= tile && tile < COUNT) products(tile, a[k - first], unit + step * step_pitch(), step == 0);
        }
      close_products();
      wait_for_products<1>();
    }
  }

  template <class T>
  DEVICE void multiply(Sum* into, int tile, u32* fragment, u32 unit, int plane, bool adds) const {
    constexpr bool ALONG_ROWS = TRANSPOSED && sizeof(T) == 2 && Format::CHANNELS == 16;
    wgmma<T, ROWS, ALONG_ROWS>(into + tile * TILE_SUMS, fragment, descriptor(unit + plane * plane_pitch()), adds);
  }

  // The products of one plane with the same plane.
  template <class T, int COUNT, int PLANE, int LENGTH>
  DEVICE void issue_plane(Sum* into, const int* tiles, const int (&offsets)[LENGTH], u32 unit, bool adds) const {
    issue<LENGTH, COUNT, PLANE, 1>(tiles, offsets, unit, [&](int tile, auto& a, u32 at, bool first) {
      multiply<T>(into, tile, a[0], at, PLANE, adds || !first);
    });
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
    Sum* total = sums.recent + first * TILE_SUMS;
    if constexpr (same<Format, TwoHalves>) {
      Sum small[COUNT * TILE_SUMS];
      issue<LENGTH, COUNT, 0, 2>(gathered + first, offsets, unit, [&](int tile, auto& a, u32 at, bool first) {
        multiply<Half>(small, tile, a[1], at, 0, !first);
        multiply<Half>(fresh, tile, a[0], at, 0, !first);
        multiply<Half>(small, tile, a[0], at, 1, true);
      });
      settle<COUNT>(fresh), settle<COUNT>(small);
#pragma unroll
      for (int i = 0; i < COUNT * TILE_SUMS; ++i)
        total[i] += (fresh[i] + small[i] * (1 / TwoHalves::LOW_SCALE)), pin(total[i]);
    } else {
      issue_plane<Bfloat, COUNT, 1>(fresh, gathered + first, offsets, unit, false);
      issue_plane<float, COUNT, 0>(fresh, gathered + first, offsets, unit, true);
      settle<COUNT>(fresh);
#pragma unroll
      for (int i = 0; i < COUNT * TILE_SUMS; ++i) total[i] += fresh[i], pin(total[i]);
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
      issue_plane<Operand, TILES, 0>(sums.recent, gathered, offsets, place.unit, true);
      settle<TILES>(sums.recent);
    }
    place.offsets += LENGTH * OFFSET_STEP, place.unit += LENGTH * SLIDE * step_pitch();
    sums.count_chain();
  }
};
