#pragma once

#include <variant>

#include <troupe/kernels/attention/gpu/chunks.hpp>
#include <troupe/kernels/attention/gpu/merges.hpp>
#include <troupe/kernels/attention/gpu/simt.hpp>
#include <troupe/kernels/delta_rule/gpu/simt.hpp>
#include <troupe/kernels/gpu/simt/casts.hpp>
#include <troupe/kernels/gpu/simt/checksum.hpp>
#include <troupe/kernels/head/gpu/tiles.hpp>
#include <troupe/kernels/pointwise/gpu/simt.hpp>
#include <troupe/kernels/sampling/gpu/simt.hpp>

namespace troupe::simt {

/// One launch of a kernel that every GPU has.
struct Kernel {
  std::variant<RmsNorm, RmsNormBackward, Swiglu, Rotate, StoreKv, PagedAttention<1>, PagedAttention<3>, MergeSplits,
               MergeChunks, MergeAncestors, Convolve, DeltaSteps, SliceSums, SliceGradient, MergeParts, DrawTokens,
               Checksums, Casts>
      any;
};

/// One launch of the Hopper head.
struct HopperKernel {
  std::variant<TileSums<WideTile>, TileGradient<WideTile>, TileSums<TallTile>, TileGradient<TallTile>> any;
};

}  // namespace troupe::simt
