// The wgmma main loop, for all three passes.
//
// wgmma takes one operand from registers. That is the patch, which ldmatrix gathers, so a tile may
// have any shape and a tap is a change of address. So the block's columns are the instruction's
// rows, in *fragments* of sixteen for each warp, and the block's ROWS are its columns.
//
// A `Walk` says which fragments to gather and what each is multiplied with. Shared memory is the
// limit unless there are many rows, so a walk may *slide*: one fragment then serves SLIDE taps.
//   N, TRANSPOSED   the rows of one product; whether the sum runs over cells
//   ROWS_TRANSPOSED whether a unit of the other operand runs along the rows
//   GRAIN           the steps that are always taken together
//   LAST_TILES      the tiles that the last consumer uses
//   begin(ring)     starts a stage
//   next<LENGTH>()  the next LENGTH grains, as a chain. For COUNT tiles from `first` on, that has
//                   fragments<COUNT>(), address<COUNT>(first, k) and products<COUNT, K>(multiply)
#pragma once
#include "../sums.cuh"
#include "../window.cuh"
#include "ring.cuh"

constexpr int TILES = COLUMN_TILES / 2, TILE_SUMS = ROWS / 2;  // a warp's, and a lane's in each

template <int N>
struct Constant {
  static constexpr int VALUE = N;
};

// The compiler declines to unroll the longest of these loops, and the sums would then leave the
// registers.
template <int FIRST, int END, class Body>
DEVICE void unrolled(Body body) {
  constexpr int MIDDLE = (FIRST + END) / 2;  // a long recursion is slow to compile
  if constexpr (FIRST + 1 == END) body(Constant<FIRST>{});
  else if constexpr (FIRST < END) unrolled<FIRST, MIDDLE>(body), unrolled<MIDDLE, END>(body);
}

template <class Walk>
class WgmmaLoop {
 public:
  Sums sums;

  DEVICE WgmmaLoop(const Layout& layout, const Walk& walk, Retired& retired)
      : sums(retired), layout(layout), walk(walk) {}

  // Multiplies the ring's next stage. Returns false if the producers gave up on it.
  DEVICE bool consume(Ring& ring) {
    constexpr int LENGTH = CHAIN / Walk::GRAIN;
    Stage stage = ring.wait_until_full();
    int grains = u32(stage.steps) / Walk::GRAIN;
    walk.begin(ring);
#pragma unroll 1
    for (; grains >= LENGTH; grains -= LENGTH) take<LENGTH>(stage.factor);
    if constexpr (TAIL) {
#pragma unroll 1
      for (; LENGTH > 3 && grains >= 2; grains -= 2) take<2>(stage.factor);
#pragma unroll 1
      for (; LENGTH > 1 && grains > 0; --grains) take<1>(stage.factor);
    }
    ring.give_back();
    ring.advance();
    sums.retire_if_due();
    return !SCALES || stage.factor != 0;
  }

 private:
  const Layout& layout;
  Walk walk;
  bool is_last = uniform(warp_id()) >= WARPS - 4;  // of the consumers

  // Gathers PLANES planes from FIRST_PLANE on, and issues `multiply(fragments, sum, unit,
  // is_first)`. While a batch runs, the next one is gathered, or the fragments so many AHEAD of it.
  template <int COUNT, int FIRST_PLANE, int PLANES, class Chain, class Multiply>
  DEVICE void issue(const Chain& chain, int first_tile, Multiply multiply) const {
    constexpr int FRAGMENTS = Chain::template fragments<COUNT>();
    int plane_bytes = 2 * sizeof(Unit) * int(layout.slice_pitch);
    u32 a[FRAGMENTS][PLANES][4];
    auto gather = [&](int first, int end) INLINE {
#pragma unroll
      for (int i = first * PLANES; i < smaller(end, FRAGMENTS) * PLANES; ++i)
        load_matrices<4, Walk::TRANSPOSED>(a[i / PLANES][i % PLANES],
                                           chain.template address<COUNT>(first_tile, i / PLANES) +
                                               (FIRST_PLANE + i % PLANES) * plane_bytes);
    };
    gather(0, AHEAD);
    unrolled<0, (FRAGMENTS + BATCH_SIZE - 1) / BATCH_SIZE>([&](auto batch) INLINE {
      constexpr int FIRST = batch.VALUE * BATCH_SIZE, END = smaller(FIRST + BATCH_SIZE, FRAGMENTS);
      gather(FIRST + AHEAD, END + AHEAD);
      open_products();
      unrolled<FIRST, END>([&](auto k) INLINE {
        auto& fragment = a[k.VALUE];
        chain.template products<COUNT, k.VALUE>([&](int sum, u32 unit, bool is_first) INLINE {
          multiply(fragment, sum, unit, is_first);
        });
      });
      close_products();
      wait_for_products<1>();
    });
  }

  template <class T>
  DEVICE void product(Sum* into, u32* fragment, u32 unit, int plane, bool adds) const {
    Pitches pitch = walk.pitches();
    u64 descriptor = u64(pitch.octet) << 32 | (unit + plane * pitch.plane + (pitch.depth << 16));
    wgmma<T, Walk::N, Walk::ROWS_TRANSPOSED>(into, fragment, descriptor, adds);
  }

  // The products of one plane with the same plane.
  template <class T, int COUNT, int PLANE, class Chain>
  DEVICE void issue_plane(const Chain& chain, int first_tile, Sum* into, bool adds) const {
    issue<COUNT, PLANE, 1>(chain, first_tile,
                           [&](auto& a, int sum, u32 unit, bool is_first) INLINE {
                             product<T>(into + sum, a[0], unit, PLANE, adds || !is_first);
                           });
  }

  template <int COUNT>
  static DEVICE void settle(Sum* into) {
    wait_for_products<0>();
#pragma unroll
    for (int i = 0; i < COUNT * TILE_SUMS; ++i) pin(into[i]);
  }

  // Short chains take a few tiles at a time, which leaves room for their own sums. Small products
  // come first or are kept apart, so that large ones do not cut them short.
  template <int COUNT, class Chain>
  DEVICE void short_chain(Chain chain, int first_tile, float factor) {
    // Or the compiler would keep all descriptors from one call to the next, and run out of room.
    chain.unit += first_tile * layout.zero;
    Sum fresh[COUNT * TILE_SUMS], small[COUNT * TILE_SUMS];
    if constexpr (SCALES) {
      issue<COUNT, 0, 2>(chain, first_tile, [&](auto& a, int sum, u32 unit, bool is_first) INLINE {
        product<Half>(small + sum, a[1], unit, 0, !is_first);
        product<Half>(fresh + sum, a[0], unit, 0, !is_first);
        product<Half>(small + sum, a[0], unit, 1, true);
      });
      settle<COUNT>(small);
    } else {
      issue_plane<Bfloat, COUNT, 1>(chain, first_tile, fresh, false);
      issue_plane<float, COUNT, 0>(chain, first_tile, fresh, true);
    }
    settle<COUNT>(fresh);
#pragma unroll
    for (int i = 0; i < COUNT * TILE_SUMS; ++i) {
      Sum& total = sums.recent[first_tile * TILE_SUMS + i];
      total += SCALES ? (fresh[i] + small[i] * (1 / TwoHalves::LOW_SCALE)) * factor : fresh[i];
      pin(total);
    }
  }

  // Takes tiles FIRST to END.
  template <int FIRST, int END, class Chain>
  DEVICE void short_chains(const Chain& chain, float factor) {
    if constexpr (FIRST < END) {
      short_chain<smaller(AT_ONCE, END - FIRST)>(chain, FIRST, factor);
      short_chains<FIRST + AT_ONCE, END>(chain, factor);
    }
  }

  template <int COUNT, class Chain>
  DEVICE void long_chain(const Chain& chain) {
    issue_plane<Operand, COUNT, 0>(chain, 0, sums.recent, true);
    settle<COUNT>(sums.recent);
  }

  template <int LENGTH>
  DEVICE void take(float factor) {
    constexpr int FEWER = Walk::LAST_TILES;
    const auto chain = walk.template next<LENGTH>();
    bool takes_all = FEWER == TILES || !is_last;
    if constexpr (SHORT_CHAINS) {
      short_chains<0, FEWER>(chain, factor);
      if (takes_all) short_chains<FEWER, TILES>(chain, factor);
    } else {
      if (takes_all) long_chain<TILES>(chain);
      else long_chain<FEWER>(chain);
    }
    sums.count_chain();
  }
};
