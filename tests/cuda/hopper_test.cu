// What the Hopper kernel's epilogues assume of CUTLASS, evaluated on the host. It needs no GPU.

#include <set>
#include <utility>

#include <catch2/catch_template_test_macros.hpp>

#include <troupe/kernels/cuda/hopper_head.cuh>

namespace simt = troupe::simt;
namespace hopper = troupe::cuda::hopper;

TEMPLATE_TEST_CASE("each accumulator of each thread is the logit that CuTe puts there", "", simt::WideTile,
                   simt::TallTile) {
  const auto tile = cute::make_identity_tensor(cute::take<0, 2>(hopper::TileShape<TestType>{}));
  std::set<std::pair<int, int>> seen;
  for (int thread = 0; thread < TestType::threads; ++thread) {
    const auto places = typename hopper::Mainloop<TestType>::TiledMma().get_thread_slice(thread).partition_C(tile);
    REQUIRE(int{cute::size(places)} == TestType::own_rows * TestType::per_row);
    for (int own = 0; own < TestType::own_rows; ++own) {
      for (int i = 0; i < TestType::per_row; ++i) {
        const auto place = places(TestType::accumulator_of(own, i));
        const std::pair expected{TestType::row_of(thread, own), TestType::column_of(thread, i)};
        REQUIRE(std::pair<int, int>(cute::get<0>(place), cute::get<1>(place)) == expected);
        seen.insert(expected);
      }
    }
  }
  CHECK(std::ssize(seen) == std::int64_t{TestType::rows} * TestType::columns);
}

TEMPLATE_TEST_CASE(
    "the launch covers the window with whole clusters, and needs no workspace and no more shared memory than there "
    "is",
    "", simt::WideTile, simt::TallTile) {
  using Kernel = hopper::Kernel<simt::TileSums<TestType>>;
  constexpr int multiprocessors = 132, shared_bytes = 227 * 1024;
  CHECK(int{Kernel::SharedStorageSize} <= shared_bytes);
  for (const int rows : {1, 64, 129, 1388, 2560}) {
    for (const int columns : {1, 256, 257, 152064}) {
      CAPTURE(rows, columns);
      const simt::TileSums<TestType> sums{{nullptr, nullptr, /*depth=*/8, {nullptr, 0, rows, columns, 1}}, nullptr, 0};
      const auto arguments = hopper::arguments_of(sums, 0, multiprocessors);
      CHECK(Kernel::can_implement(arguments));
      CHECK(Kernel::get_workspace_size(arguments) == 0);

      // The kernel's own parameters would need the driver, for the descriptors.
      typename Kernel::Params params{.problem_shape = arguments.problem_shape, .hw_info = arguments.hw_info};
      params.scheduler = Kernel::TileScheduler::to_underlying_arguments(
          cute::append<4>(arguments.problem_shape, 1), hopper::TileShape<TestType>{}, hopper::ClusterShape<TestType>{},
          arguments.hw_info, arguments.scheduler);
      const auto down = simt::parts_of(rows, std::int64_t{TestType::cluster} * TestType::rows) * TestType::cluster;
      const auto tiles = down * simt::parts_of(columns, TestType::columns);
      CHECK(std::cmp_equal(params.scheduler.blocks_per_problem_, tiles));
      const dim3 grid = Kernel::get_grid_shape(params);
      CHECK(grid.x % TestType::cluster == 0);
      CHECK(std::int64_t{grid.x} * grid.y * grid.z == std::min<std::int64_t>(tiles, multiprocessors));
    }
  }
}
