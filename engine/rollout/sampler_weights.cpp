#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>

namespace troupe {
namespace {

WeightOptions for_rank(WeightOptions options, Cut tp_rank) {
  options.share.tp_rank = tp_rank;
  return options;
}

}  // namespace

WeightOptions decoding_options(const RunConfig& config, at::Device device) {
  const at::ScalarType type = sampler_type(config);
  return {.layout = Layout::decoding,
          .frozen_type = type,
          .trained_type = type,
          .device = device,
          .packed_type = packed_type(config)};
}

WeightOptions resident_options(const RunConfig& config, at::Device device) {
  WeightOptions options = decoding_options(config, device);
  if (config.rollout.quantization == "int8") options.packed_type = at::kChar;
  return options;
}

SamplerWeights::Copy::Copy(const ModelSpec& spec, const RunConfig& config, WeightOptions options, Subset subset,
                           const Parameters* given) {
  options.subset = subset;
  options.offload = offload_folder(config, config.rollout.offload, "parameters");
  options.given = given;
  weights = std::make_shared<Weights>(spec, std::move(options));
  sink = sink_for({weights.get()}, weights);
  if (weights->spec().tp_rank.count == 1) return;
  sink->read = nullptr;
  sink->wants = std::bind_front(&Weights::has_any_of, weights);
}

SamplerWeights::SamplerWeights(const ModelSpec& spec, const RunConfig& config, at::Device device, Cut tp_rank)
    : spec_(spec),
      options_(for_rank(decoding_options(config, device), tp_rank)),
      resident_options_(for_rank(resident_options(config, device), tp_rank)),
      frozen_(spec, config, options_, Subset::frozen, nullptr),
      serving_(spec, config, options_, Subset::trained, frozen_.weights.get()),
      shadow_(updates_in_place(config) ? serving_
                                       : Copy(spec, config, options_, Subset::trained, frozen_.weights.get())) {
  serving_.sink->read_base = std::bind_front(&Weights::read, shadow_.weights);
  shadow_.sink->read_base = std::bind_front(&Weights::read, serving_.weights);
}

void SamplerWeights::populate() const { shadow_.weights->populate(); }

void SamplerWeights::swap() {
  std::swap(serving_, shadow_);
  if (resident_) resident_->copy_from(*serving_.weights);
}

void SamplerWeights::onload() {
  if (resident_ || (!serving_.weights->is_offloaded() && resident_options_.packed_type != at::kChar)) return;
  resident_ = std::make_unique<Weights>(spec_, resident_options_);
  resident_->copy_from(*frozen_.weights);
  resident_->copy_from(*serving_.weights);
}

std::vector<const Parameters*> SamplerWeights::copies() const {
  if (resident_) return {resident_.get()};
  if (serving_.weights == shadow_.weights) return {serving_.weights.get()};
  return {serving_.weights.get(), shadow_.weights.get()};
}

void SamplerWeights::offload() {
  if (serving_.weights->is_offloaded()) resident_.reset();
}

}  // namespace troupe
