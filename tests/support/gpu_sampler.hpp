#pragma once

#include <memory>

#include "support/gpu.hpp"
#include "support/trainers.hpp"
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>

namespace troupe::test {

/// A sampler on a GPU, whose weights arrive as a rollout worker's do.
struct GpuSampler {
  GpuSampler(const char* family, const char* dtype, const Json& changes = Json::object(), bool offloads = false) {
    Json shape{{"head_dim", 16}, {"n_embd", 64}, {"initializer_range", 0.1}};
    shape.update(changes);
    model.spec = small_spec(family, /*tied=*/true, shape);
    config.model.device = "cuda";
    config.model.dtype = dtype;
    config.rollout.ignore_eos = true;
    config.rollout.max_new_tokens = 6;
    if (offloads) config.rollout.offload = {"parameters", "kv_cache"};
    config.rollout.max_sequences = 8;
    config = completed(config);
    if (config.model.dtype == "bfloat16" && !gpu::info(device).has_bfloat16()) SKIP("needs bfloat16");
    sampler = std::make_unique<Sampler>(model, config, CacheSize{64, model.spec.state.recurrent_layers > 0 ? 12 : 0});
    weights = std::make_unique<SamplerWeights>(model.spec, config, device);
    if (!offloads) record_graphs();
    swap_in(0);
  }

  void record_graphs() const { REQUIRE(sampler->record_graphs(weights->copies())); }

  TensorSources tensors_of(std::int64_t version) const {
    return cast(random_weights(model.spec, version), sampler_dtype(config));
  }

  void swap_in(std::int64_t version) {
    for (const TensorSource& tensor : tensors_of(version)) {
      std::vector<std::byte> bytes(tensor.bytes);
      tensor.read(0, bytes);
      weights->shadow_sink()->store(tensor, 0, bytes);
    }
    weights->swap();
    sampler->scheduler().swapped(version);
  }

  std::vector<Group> sample(const std::vector<Task>& requests) {
    for (const Task& task : requests) sampler->scheduler().submit(task);
    std::vector<Group> groups;
    while (auto complete = sampler->step(weights->serving())) std::ranges::move(*complete, std::back_inserter(groups));
    return groups;
  }

  /// Returns the largest difference from the log-probs that the CPU's trainer computes with that version.
  double gap(std::vector<Group> groups, std::int64_t version) const {
    Weights exact(model.spec);
    exact.load(tensors_of(version));
    const MicroBatch batch = pack(std::move(groups), 100000).front();
    const auto logprobs = score_tokens(exact, batch.forest, batch.targets).logprob;
    return logprobs.sub(at::tensor(batch.sampled_logprobs)).abs().max().item<double>();
  }

  double tolerance() const { return config.model.dtype == "float32" ? 1e-4 : 0.05; }

  at::Device device = need_gpus();
  Model model = tiny_model();
  RunConfig config = tiny_run();
  std::unique_ptr<Sampler> sampler;
  std::unique_ptr<SamplerWeights> weights;
};

}  // namespace troupe::test
