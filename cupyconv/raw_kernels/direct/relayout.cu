// Copies channels-last data to channels-first. Both patches are the same cells of shared memory.
#include "tiling.cuh"

struct Params {
  Scalars scalars;
  Tiling tiling;
};

KERNEL(relayout, THREAD_BOUND, 1) {
  Block block(p.tiling);
  block.for_each_stage(
      x, w, [](Stage) {},
      [&](Stage stage) {
        block.write_patch(y, p.scalars, stage, [](const OutputMover&, const Digits&) {});
      });
}
