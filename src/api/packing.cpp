// gemm8_pack_mxfp4.
#include "api/boundary.hpp"
#include "api/stacks.hpp"

using namespace gemm8::impl;

gemm8_status gemm8_pack_mxfp4(const gemm8_pack_args* args) {
  return guarded("pack_mxfp4", [&] {
    Operands operands(Purpose::kRun);
    const gemm8_pack_args call = size_checked("args", args);
    const NamedStack blocks = operands.stack("blocks", call.blocks, only(Type::kUint8), true);
    if (2 * blocks.cols % mxfp4::kGroup != 0) {
      fail(GEMM8_BAD_VALUE, blocks, ": expected [E, R, K / 2], with K a multiple of ", mxfp4::kGroup);
    }
    const auto like_blocks = [&](const NamedStack& stack, int64_t rows, int64_t cols) {
      if (stack.count == blocks.count && stack.rows == rows && stack.cols == cols) return stack;
      fail(GEMM8_BAD_VALUE, stack, ", but ", blocks, ": expected [", blocks.count, ", ", rows, ", ", cols, "]");
    };
    const int64_t groups = 2 * blocks.cols / mxfp4::kGroup;
    const NamedStack exponents =
        like_blocks(operands.stack("exponents", call.exponents, only(Type::kUint8), true), blocks.rows, groups);
    const NamedStack w = like_blocks(operands.stack("w", call.w, only(Type::kUint8), true, Access::kWrite),
                                     ceil_div(blocks.rows, mxfp4::kStripRows), groups * mxfp4::kPatchBytes);
    expect_packed_layout(w);
    const NamedStack scale =
        like_blocks(operands.stack("scale", call.scale, only(Type::kFloat32), true, Access::kWrite), blocks.rows, 1);

    const Packing problem{blocks,        exponents,        w,        scale,       blocks.count,
                          blocks.stride, exponents.stride, w.stride, scale.stride};
    const Device device(operands.device());
    if (problem.tasks() == 0) return;
    const DeviceGuard guard(device);
    device.backend.pack(problem, {device.hardware, call.queue.stream, nullptr});
  });
}
