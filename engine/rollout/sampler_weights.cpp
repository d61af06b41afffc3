#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>

namespace troupe {

SamplerWeights::Copy::Copy(const ModelSpec& spec, const RunConfig& config, Subset subset, const Parameters* given)
    : weights(std::make_shared<Weights>(
          spec, WeightOptions{.layout = Layout::decoding,
                              .subset = subset,
                              .offload = offload_folder(config, config.rollout.offload, "parameters"),
                              .given = given})),
      sink(sink_for({weights.get()}, weights)) {}

SamplerWeights::SamplerWeights(const ModelSpec& spec, const RunConfig& config)
    : spec_(spec),
      frozen_(spec, config, Subset::frozen, nullptr),
      serving_(spec, config, Subset::trained, frozen_.weights.get()),
      shadow_(spec, config, Subset::trained, frozen_.weights.get()) {}

void SamplerWeights::populate() const { shadow_.weights->populate(); }

void SamplerWeights::swap() {
  std::swap(serving_, shadow_);
  if (resident_) resident_->copy_from(*serving_.weights);
}

void SamplerWeights::onload() {
  if (!serving_.weights->is_offloaded()) return;
  resident_ = std::make_unique<Weights>(spec_, WeightOptions{Layout::decoding});
  resident_->copy_from(*frozen_.weights);
  resident_->copy_from(*serving_.weights);
}

}  // namespace troupe
