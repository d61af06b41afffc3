#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

// This replaces CuTe's one direct call to the driver, which would keep the program from starting without a driver.
#define cuDriverGetVersion(version) static_cast<CUresult>(cudaDriverGetVersion(version))

// clang-format off
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

#include <troupe/kernels/cuda/thread.cuh>
#include <troupe/kernels/head/gpu/tiles.hpp>

/// This is the output layer on Hopper: CUTLASS's persistent, warp-specialised GEMM, with an epilogue that consumes the
/// logits.
///
/// One warp loads tiles of both operands by TMA into a ring of shared-memory stages. Two warpgroups take turns: while
/// one runs WGMMA over a tile, the other runs the epilogue of its last. So the exponentials hide behind the product,
/// which matters for narrow models.
namespace troupe::cuda::hopper {

using Element = cutlass::bfloat16_t;
// A depth of 64 is one row of the 128-byte swizzle.
template <class Tile>
using TileShape = cute::Shape<cute::Int<Tile::rows>, cute::Int<Tile::columns>, cute::_64>;
template <class Tile>
using ClusterShape = cute::Shape<cute::Int<Tile::cluster>, cute::_1, cute::_1>;

// The kernel's barriers need room beside the stages.
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<1024>;
template <class Tile>
using Mainloop =
    cutlass::gemm::collective::CollectiveBuilder<cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element,
                                                 cutlass::layout::RowMajor, 8, Element, cutlass::layout::ColumnMajor, 8,
                                                 float, TileShape<Tile>, ClusterShape<Tile>, Stages,
                                                 cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;

/// Gives a simt::TileSums or TileGradient the form of a collective epilogue. It has no C or D matrix.
template <class Finish>
class Epilogue {
  using Tile = Finish::Tile;
  static_assert(Mainloop<Tile>::DispatchPolicy::Stages >= 4);
  static_assert(cute::size(typename Mainloop<Tile>::TiledMma{}) == Tile::threads);

 public:
  using ElementC = void;
  using ElementD = float;
  using StrideC = cute::Stride<std::int64_t, cute::_1, std::int64_t>;
  using StrideD = StrideC;
  using Arguments = Finish;
  using Params = Finish;
  struct SharedStorage {};

  template <class Problem>
  static Params to_underlying_arguments(const Problem& /*problem*/, const Arguments& arguments, void* /*workspace*/) {
    return arguments;
  }

  template <class Problem>
  static std::size_t get_workspace_size(const Problem& /*problem*/, const Arguments& /*arguments*/) {
    return 0;
  }

  template <class Problem>
  static bool can_implement(const Problem& /*problem*/, const Arguments& /*arguments*/) {
    return true;
  }

  CUTLASS_HOST_DEVICE explicit Epilogue(const Params& finish) : finish_(finish) {}

  /// `thread` counts within the warpgroup.
  template <class Problem, class Shape, class Place, class Logits, class Mma, class Residue>
  CUTLASS_DEVICE void operator()(Problem /*problem*/, Shape /*shape*/, Place place, const Logits& logits, Mma /*mma*/,
                                 Residue /*residue*/, int thread, char* /*shared*/) const {
    static_assert(cute::size(typename Logits::layout_type{}) == Tile::own_rows * Tile::per_row);
    finish_.finish(Thread{thread, 0}, logits, cute::get<0>(place), cute::get<1>(place));
  }

 private:
  const Params& finish_;
};

template <class Finish>
using Kernel = cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int>, Mainloop<typename Finish::Tile>,
    cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<Epilogue<Finish>>>;

template <class Finish>
Kernel<Finish>::Arguments arguments_of(const Finish& finish, int device, int multiprocessors) {
  const auto& [hidden, weight, depth, window] = finish.product;
  const auto stride = cute::make_stride(std::int64_t{depth}, cute::_1{}, std::int64_t{0});
  typename Kernel<Finish>::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {window.rows, window.columns, depth},
      {static_cast<const Element*>(hidden), stride, static_cast<const Element*>(weight), stride},
      finish,
      {device, multiprocessors}};
  // Tiles go down the rows first: the caller keeps those few enough to stay in L2, so each weight leaves memory once. A
  // swizzle would round the rows up to many tiles.
  arguments.scheduler.raster_order = Kernel<Finish>::TileScheduler::RasterOrderOptions::AlongM;
  arguments.scheduler.max_swizzle_size = 1;
  return arguments;
}

}  // namespace troupe::cuda::hopper
