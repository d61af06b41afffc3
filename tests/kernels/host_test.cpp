#include <thread>

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <catch2/catch_test_macros.hpp>

#include "support/tensors.hpp"
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>

using namespace troupe;

TEST_CASE("busy roles divide all cores by weight, and a role alone gets them all") {
  CoreShare share(10);
  CoreShare::Seat trainer(share, 3), sampler(share, 1);
  trainer.work();
  CHECK(trainer.threads() == 10);
  std::jthread([&] { sampler.work(); }).join();
  CHECK(sampler.threads() == 3);
  CHECK(at::get_num_threads() == 10);
  trainer.work();
  CHECK(at::get_num_threads() == 7);
  sampler.rest();
  trainer.work();
  CHECK(trainer.threads() == 10);
  use_threads(2);
}

TEST_CASE("fixed threads stay fixed for LibTorch, while Troupe's kernels keep to the share") {
  CoreShare share(4);
  CoreShare::Seat trainer(share, 1, /*fixed_threads=*/3), sampler(share, 1);
  trainer.work();
  CHECK(kernel_threads() == 3);
  std::jthread([&] { sampler.work(); }).join();
  trainer.work();
  CHECK(at::get_num_threads() == 3);
  CHECK(kernel_threads() == 2);
  use_threads(2);
}

TEST_CASE("processes that have one table divide their cores as roles in one process do") {
  const auto table = CoreShare::make_table();
  CoreShare here(10, table), there(10, SharedSegment::attach(table->id()));
  CoreShare::Seat trainer(here, 3), sampler(there, 1);
  sampler.work();
  trainer.work();
  CHECK(trainer.threads() == 7);
  sampler.rest();
  trainer.work();
  CHECK(trainer.threads() == 10);
  use_threads(2);
}

TEST_CASE("a sum of squares is the same on any number of threads") {
  const auto values = at::randn({1000003});
  use_threads(1);
  const double alone = sum_of_squares(values);
  use_threads(3);
  CHECK(sum_of_squares(values) == alone);
  use_threads(2);
}

TEST_CASE("a freed buffer is used again, but never while it is held") {
  use_caching_allocator();
  auto first = at::ones({1 << 20});
  const void* address = first.const_data_ptr();
  CHECK(at::zeros({1 << 20}).const_data_ptr() != address);
  CHECK(first.sum().item<double>() == 1 << 20);
  first.reset();
  CHECK(at::empty({(1 << 20) - 100}).const_data_ptr() == address);
  release_cached_memory();
}

TEST_CASE("a new buffer takes memory at once only while that is asked for") {
  use_caching_allocator();
  const auto grows_by_mib = [] {
    release_cached_memory();
    const double before = resident_memory_mib();
    const auto buffer = at::empty({64 << 20}, at::kByte);
    return resident_memory_mib() - before;
  };
  {
    const EagerPages eager;
    CHECK(grows_by_mib() > 60);
  }
  CHECK(grows_by_mib() < 30);
}

TEST_CASE("buffers can be taken and freed by address alone, as oneDNN does") {
  use_caching_allocator();
  c10::Allocator& allocator = *c10::GetCPUAllocator();
  for (const std::size_t size : {100, 1 << 20}) CHECK_NOTHROW(allocator.raw_deallocate(allocator.raw_allocate(size)));
}
