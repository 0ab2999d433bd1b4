// The weight gradient on wgmma. A stage is one tile: dy, laid out as wgmma reads it, and x's patch.
#include "position_walk.cuh"
#include "scaling.cuh"

using Notes = Scales<2>::Notes[TEAMS];

// Calls `work(index, mark)` for each tile of this block.
template <class Work>
DEVICE void for_each_tile(const Params& p, const Job& job, u8* mark, Work work) {
#pragma unroll 1
  for (int index = job.split; index < p.tiles; index += p.splits, ++mark)
    if (!REDOES || uniform(*mark)) work(index, mark);
}

DEVICE void produce(const Params& p, const X* x, const W* dy, u8* marks, int team) {
  Scales<2> scales(tables_of_kernel<Notes>()[team], team, 0);
  Ring ring(p.layout);
  Input input(p.tiling.input);
  Gradient gradient(p.tiling.output);
  Job job(p, blockIdx.x);
  int table = 0;
  u32 turn = 0, were_whole = 0;  // a bit for each buffer: it has the offsets of a whole tile
  auto stage = [&](int index) INLINE {
    Tile tile(p.tiling, index);
    i64* places = patch_table(p.layout, team, table ^= 1);
    job.locate_input(p, tile, input, places);
    if (!W_COPIES) job.locate_gradient(p, tile, gradient, places);
    bool whole = tile.whole, empty = PHASED && tile.empty;
    sync_team(team);
    float factor = 1;
    Range ranges[2];
    do {
      job.start_input(p, input, x);
      if (BOTH_AT_ONCE) job.start_gradient(p, gradient, dy);
      ring.wait_until_free();
      if (W_COPIES) copy_gradient(p, job, tile, dy, shared_address(ring.units()));
      ranges[0] = input.finish<false, true>(
          into_slices(ring.units() + p.layout.patch_cell, p.layout.slice_pitch), scales[0]);
      if (W_COPIES) break;
      if (!BOTH_AT_ONCE) job.start_gradient(p, gradient, dy);
      ranges[1] =
          gradient.finish<true, false>([&](int cell, const Encoded& words)
                                           INLINE { put_gradient(p, ring.units(), cell, words); },
                                       scales[1]);
    } while (SCALES && scales.judge(ranges, factor) == scales.AGAIN);
    // With an even number of buffers, or one team, each buffer is always the same team's.
    bool owned = TEAMS == 1 || p.layout.buffers % 2 == 0;
    if (!(owned && whole && were_whole >> ring.buffer & 1))
      Tile(p.tiling, opaque(index))
          .list_offsets(p.tiling, shared_address(ring.units()), ring.offsets());
    were_whole = (were_whole & ~(1 << ring.buffer)) | whole << ring.buffer;
    if (W_COPIES) wait_for_copies();
    publish_stores();
    ring.hand_over({empty || factor == 0 ? 0 : int(p.tiling.output.cells) / STEP, factor});
  };
  for_each_tile(p, job, marks, [&](int index, u8*) INLINE {
    if (turn++ % TEAMS == team) stage(index);
    ring.advance();
  });
}

DEVICE void consume(const Params& p, Y* dw, u8* marks) {
  Ring ring(p.layout);
  Retired retired;
  Job job(p, blockIdx.x);
  WgmmaLoop<PositionWalk> loop(p.layout, PositionWalk(p, job), retired);
  loop.sums.clear();
  for_each_tile(p, job, marks, [&](int, u8* mark) INLINE {
    bool done = loop.consume(ring);
    if (SCALES && threadIdx.x == 0) *mark = !done;
  });
  loop.sums.close();

  Epilogue& e = *reinterpret_cast<Epilogue*>(aligned_shared() + RING_START);
  job = Job(p, opaque(int(blockIdx.x)));  // cheaper to work out again than to keep
  sync_consumers();
  job.list_columns(p, e);
  sync_consumers();
#pragma unroll
  for (int half = 0; half < 2 * TILES; ++half) {
    int column = e.places[8 * (first_slot(half / 2) + half % 2) + lane_id() / 4];
    if (column >= COLUMNS) continue;
#pragma unroll
    for (int i = 0; i < ROWS / 4; ++i)
      e.tile(i / 2 * 8 + lane_id() % 4 * 2 + i % 2, column) =
          loop.sums.recent[half / 2 * TILE_SUMS + i / 2 * 4 + half % 2 * 2 + i % 2];
  }
  sync_consumers();
  job.write(p, e, dw, REDOES ? Scalars{1, 1} : p.scalars);  // adds to the first launch's sums
}

#define MORE_ARRAYS u8 *all_marks,
KERNEL_WITH(wgmma_weight_gradient, MORE_ARRAYS, ALL_THREADS, 1) {
  Job job(p, blockIdx.x);
  if (job.box.taps() == 0) return;
  u8* marks = marks_of_block(all_marks, p.layout);
  if (REDOES && !has_marks(marks, (p.tiles - job.split + p.splits - 1) / p.splits)) return;
  take_roles([&](int team) INLINE { produce(p, x, w, marks, team); },
             [&]() INLINE { consume(p, y, marks); });
}
