#include <ATen/Functions.h>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/gpu.hpp"
#include "support/ranks.hpp"
#include <troupe/engine/train/gradients.hpp>
#include <troupe/io/error.hpp>
#include <troupe/kernels/gpu/group.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/models/over_ranks.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

std::vector<std::unique_ptr<Collectives>> form_on_gpus(std::size_t size, const GroupOptions& settings = {}) {
  test::need_gpus(size);
  return test::form_group(size, settings,
                          [](const GroupOptions& own) { return gpu::join_group(own, gpu::device_at(own.rank)); });
}

void sum_alone(Collectives& group) {
  const auto values = std::make_shared<at::Tensor>(at::ones({8}, gpu::device_at(0)));
  group.wait(group.start_sum(values_of(*values), values));
}

}  // namespace

TEST_CASE("a group of GPUs sums, scatters and gathers what is on each rank's stream") {
  const std::int64_t size = GENERATE(1, 2, 3);
  const auto group = form_on_gpus(size);
  const auto term = [&](std::int64_t rank) {
    return at::arange(size * 1000, at::kFloat).view({size, -1}).mul(rank + 1);
  };
  std::vector<std::vector<at::Tensor>> got(size);
  std::vector<std::vector<std::string>> names(size);
  test::on_each_rank(size, [&](std::size_t index) {
    const auto rank = static_cast<std::int64_t>(index);
    const at::Device device = gpu::device_at(index);
    gpu::bind_thread(device);
    // The values come from a copy that is still on its way.
    const auto pinned = gpu::pinned_bytes(device, term(0).nbytes()).view(at::kFloat).view({size, -1}).copy_(term(rank));
    const auto fresh = [&] {
      return std::make_shared<at::Tensor>(at::empty({size, 1000}, device).copy_(pinned, true));
    };
    const auto summed = fresh();
    group[index]->wait(group[index]->start_sum(values_of(*summed), summed));
    const auto scattered = fresh(), gathered = fresh();
    group[index]->start_scattered_sum(values_of(*scattered), scattered);
    group[index]->wait(group[index]->start_gather(std::as_writable_bytes(values_of(*gathered)), gathered));
    got[index] = {summed->cpu(), (*scattered)[rank].cpu(), gathered->cpu()};
    names[index] = group[index]->gather(std::to_string(rank));
  });
  const auto whole = term(size * (size + 1) / 2 - 1);
  for (std::int64_t rank = 0; rank < size; ++rank) {
    CHECK(got[rank][0].equal(whole));
    CHECK(got[rank][1].equal(whole[rank]));
    CHECK(got[0][2][rank].equal(term(rank)[rank]));
    CHECK(got[rank][2].equal(got[0][2]));
    CHECK(names[0][rank] == std::to_string(rank));
  }
}

TEST_CASE("a stream that follows a sum in bfloat16 computes with its result") {
  const auto group = form_on_gpus(2);
  Tensors got(2);
  test::on_each_rank(2, [&](std::size_t rank) {
    gpu::bind_thread(gpu::device_at(rank));
    const auto term =
        at::full({3, 100}, 1.5 + static_cast<double>(rank), at::dtype(at::kBFloat16).device(gpu::device_at(rank)));
    got[rank] = all_reduce(*group[rank], all_reduce(*group[rank], term).mul(2)).cpu();
    group[rank]->gather("done");
  });
  for (const at::Tensor& sum : got) CHECK(sum.equal(at::full({3, 100}, 16, at::kBFloat16)));
}

TEST_CASE("a stream that follows a sum is let go at a stop, and is reported as blocked until then") {
  std::stop_source stop;
  const auto group =
      form_on_gpus(2, {.stop = stop.get_token(), .on_blocked = [&] { stop.request_stop(); }, .blocked_seconds = 0.2});
  gpu::bind_thread(gpu::device_at(0));
  all_reduce(*group[0], at::ones({8}, gpu::device_at(0)));
  gpu::synchronize(gpu::device_at(0));
  CHECK(stop.stop_requested());
  CHECK_THROWS_AS(group[0]->gather("x"), Halted);
}

TEST_CASE("a GPU whose peer stays away gives up at the deadline, and for good") {
  const auto group = form_on_gpus(2, {.deadline_seconds = 10});
  CHECK_THROWS_AS(sum_alone(*group[0]), PeerError);
  CHECK_THROWS_WITH(group[0]->gather("x"), ContainsSubstring("did not answer within 10 s"));
}

TEST_CASE("a stop ends a GPU's wait for its peer") {
  std::stop_source stop;
  const auto group = form_on_gpus(2, {.stop = stop.get_token()});
  const std::jthread later([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    stop.request_stop();
  });
  CHECK_THROWS_AS(sum_alone(*group[0]), Halted);
}

TEST_CASE("two ranks on one GPU are refused by name") {
  const at::Device device = test::need_gpus();
  CHECK_THROWS_WITH(test::form_group(2, {}, [&](const GroupOptions& own) { return gpu::join_group(own, device); }),
                    ContainsSubstring("each needs its own"));
}
