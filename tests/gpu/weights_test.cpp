#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/gpu.hpp"
#include "support/trainers.hpp"
#include <troupe/engine/weights/transfer.hpp>
#include <troupe/kernels/gpu/memory.hpp>

using namespace troupe;

namespace {

/// A role's end of a transfer, in a process of its own as far as UCX can tell.
struct Node {
  explicit Node(at::Device device) { pool->use_device(device); }

  /// `damage` may change each bucket once it is open.
  void pull(Node& holder, const Manifest& manifest, Weights& target,
            const std::function<void(const Bucket&)>& damage = {}) {
    Transfer transfer(manifest, sink_for({&target}, nullptr), staging, links, /*timeout_seconds=*/20);
    transfer.read_from({"the holder"});
    std::vector<Bucket> held;
    while (!transfer.whole()) {
      while (const auto ask = transfer.next_to_open()) {
        auto opened = holder.staging.find(manifest.channel, manifest.version)->open(ask->bucket);
        if (!opened) throw Error("the version is gone");
        if (damage) damage(opened->first);
        held.push_back(opened->first);
        transfer.opened(opened->second);
      }
      transfer.advance();
    }
    links.drop("the holder");
  }

  std::shared_ptr<ucx::Context> context = std::make_shared<ucx::Context>();
  ucx::Server server{context};
  std::shared_ptr<BucketPool> pool = std::make_shared<BucketPool>(context, server.address(), 4096);
  Staging staging{pool};
  Links links{context, server.address(), [](const auto&, const auto&) {}};
};

struct Fixture {
  /// Publishes in bfloat16 from the two tensor-parallel ranks of a trainer, whose windows are columns of a sampler's
  /// matrices.
  Manifest publish(Origin origin) {
    TensorSources all;
    for (std::int64_t index = 0; index < 2; ++index) {
      Weights& part = parts.emplace_back(spec, WeightOptions{.share = {.tp_rank = {index, 2}}, .device = device});
      part.load(random_weights(spec, 0));
      std::ranges::move(part.sources("BF16"), std::back_inserter(all));
    }
    return source.staging.publish(Channel::sampler, 1, Snapshot::Kind::copied, all, origin);
  }

  bool holds_it(const Weights& weights) const {
    const auto expected = test::flat(test::seeded_weights(spec, Layout::plain)).to(at::kBFloat16).to(at::kFloat);
    return test::flat(weights).to(at::kFloat).equal(expected);
  }

  at::Device device = test::need_gpus();
  ModelSpec spec = test::small_spec("llama", /*tied=*/false);
  std::deque<Weights> parts;
  Node source{device};
};

}  // namespace

TEST_CASE_METHOD(Fixture,
                 "a version goes from a GPU to a GPU, and on to pinned memory and a CPU, in either kind of bucket") {
  const Origin origin = GENERATE(Origin::gpu, Origin::gpu_buckets);
  if (origin == Origin::gpu_buckets && !source.pool->has_gpu()) SKIP("UCX cannot move this GPU's memory");
  const Manifest manifest = publish(origin);
  Node first(device), second(device), third(at::kCPU);
  Weights on_gpu(spec, {.trained_type = at::kBFloat16, .device = device}), on_cpu(spec);
  Weights parked(spec, {.trained_type = at::kBFloat16, .device = device, .offload = "unused"});
  first.pull(source, manifest, on_gpu);
  second.pull(first, manifest, parked);
  third.pull(second, manifest, on_cpu);
  CHECK(holds_it(on_gpu));
  CHECK(holds_it(parked));
  CHECK(holds_it(on_cpu));
}

TEST_CASE_METHOD(Fixture, "a bucket that is damaged in a GPU's memory is refused") {
  if (!source.pool->has_gpu()) SKIP("UCX cannot move this GPU's memory");
  const Manifest manifest = publish(Origin::gpu_buckets);
  Node receiver(device);
  Weights target(spec, {.device = device});
  const auto damage = [&](const Bucket& bucket) {
    const at::Tensor first = gpu::borrow(bucket->bytes().first(1), at::kByte);
    REQUIRE(first.device() == device);
    gpu::copy(first, first.cpu().add(1));
  };
  CHECK_THROWS_WITH(receiver.pull(source, manifest, target, damage),
                    Catch::Matchers::ContainsSubstring("arrived damaged"));
}
