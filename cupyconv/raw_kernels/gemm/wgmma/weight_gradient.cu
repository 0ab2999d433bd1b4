// The weight gradient on wgmma. A stage is one tile: dy, laid out as wgmma reads it, and x's patch.
#include "loop.cuh"
#include "../weight_gradient.cuh"

using Loop = WgmmaLoop<true, STEP>;

struct Tables {
  i64 patch[TEAMS][2][PATCH_TABLE];  // a team's warps may be a tile apart
};

// wgmma transposes 16-bit units as it reads. Wider words are transposed here: a unit of them is
// four positions of one filter.
DEVICE void put_gradient(const Params& p, Unit* units, int chunk, const Encoded& words) {
  const Layout& layout = p.layout;
  u32 position = take(chunk, p.tiling.output.pitch);
  units += chunk * OCTETS_PER_CHUNK * int(layout.octet_pitch);
#pragma unroll
  for (int plane = 0; plane < Format::PLANES; ++plane, units += layout.plane_pitch) {
    const u32* from = words[plane];
    if constexpr (STEP == 16) {
      units[position] = {{from[0], from[1], from[2], from[3]}};
      units[position + layout.octet_pitch] = {{from[4], from[5], from[6], from[7]}};
    } else {
      Unit* square = units + position / 4 * int(layout.depth_pitch);
#pragma unroll
      for (int filter = 0; filter < 8; ++filter)
        square[filter].words[position % 4] = from[filter];
    }
  }
}

DEVICE void produce(const Params& p, const X* x, const W* dy, int team) {
  Tables& tables = tables_of_kernel<Tables>();
  Ring ring(p.layout);
  Input input(p.tiling.input);
  Gradient gradient(p.tiling.output);
  Job job(p, blockIdx.x);
  int table = 0, steps = int(p.tiling.output.cells) / STEP;
  u32 turn = 0, were_whole = 0;  // a bit for each buffer: it has the offsets of a whole tile
#pragma unroll 1
  for (int index = job.split; index < p.tiles; index += p.splits, ring.advance()) {
    if (turn++ % TEAMS != team) continue;
    Tile tile(p.tiling, index);
    job.locate(p, tile, input, gradient, tables.patch[team][table ^= 1]);
    bool whole = tile.whole, empty = PHASED && tile.empty;
    sync_team(team);
#ifndef NO_LOAD
    job.start_input(p, input, x);
    if (BOTH_AT_ONCE) job.start_gradient(p, gradient, dy);
#endif
    ring.wait_until_free();
#ifndef NO_LOAD
    input.finish<false, true>(into_slices(ring.units() + p.layout.patch_cell, p.layout.slice_pitch));
    if (!BOTH_AT_ONCE) job.start_gradient(p, gradient, dy);
#endif
    // With an even number of buffers, or one team, each buffer is always the same team's.
    bool owned = TEAMS == 1 || p.layout.buffers % 2 == 0;
    if (!(owned && whole && were_whole >> ring.buffer & 1))
      Tile(p.tiling, opaque(index)).list_offsets(p.tiling, shared_address(ring.units()), ring.offsets());
    were_whole = (were_whole & ~(1 << ring.buffer)) | whole << ring.buffer;
#ifndef NO_LOAD
    gradient.finish<true, false>(
        [&](int cell, const Encoded& words) { put_gradient(p, ring.units(), cell, words); });
#endif
    publish_stores();
    ring.hand_over(empty ? 0 : steps);
  }
}

DEVICE void consume(const Params& p, Y* dw) {
  Ring ring(p.layout);
  Retired retired;
  Loop loop(p.layout, retired);
  loop.sums.clear();
  Job job(p, blockIdx.x);
#pragma unroll
  for (int t = 0; t < Loop::TILES; ++t) {
    int octet = first_column_of_warp() / 8 + 2 * t + lane_id() / 8 % 2;
    loop.gathered[t] = opaque(int(job.unit_of_octet(p, p.layout.slice_pitch, octet) * sizeof(Unit)));
  }
#pragma unroll 1
  for (int index = job.split; index < p.tiles; index += p.splits)
    loop.consume(ring, position_in_step(lane_id() / 16));

  Epilogue& e = *reinterpret_cast<Epilogue*>(dynamic_shared() + RING_START);
  job = Job(p, opaque(int(blockIdx.x)));  // cheaper to work out again than to keep
  sync_consumers();
  loop.spill(e.tile);
  job.list_columns(p, e);
  sync_consumers();
  job.write(p, e, dw);
}

KERNEL(wgmma_weight_gradient, ALL_THREADS, BLOCKS_PER_SM) {
  if (Job(p, blockIdx.x).box.taps() == 0) return;
  take_roles([&](int team) { produce(p, x, w, team); }, [&] { consume(p, y); });
}
