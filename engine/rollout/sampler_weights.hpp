#pragma once

#include <memory>

#include <troupe/engine/weights/sink.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

struct RunConfig;

/// Returns the options with which a sampler holds the whole model on its device.
WeightOptions decoding_options(const RunConfig& config, at::Device device);
/// Returns the options of the copy that a sampler decodes with. They are decoding_options(), but in int8 with
/// rollout.quantization.
WeightOptions resident_options(const RunConfig& config, at::Device device);

/// The version that a sampler serves, and the shadow that the next arrives in. Frozen parameters are there once. With
/// rollout.update_in_place the two are one.
///
/// With rollout.offload's parameters, all of these stay off the device, and onloading makes a copy there. So versions
/// arrive and are relayed in the same way whatever the sampler's state, and offloading has nothing to write. With
/// rollout.quantization that copy is made too, rounded, so that versions are relayed as they came.
class SamplerWeights {
 public:
  /// `spec` must outlive it. It starts offloaded if the config asks for that. One of several tensor-parallel ranks
  /// takes only its share, and relays nothing.
  SamplerWeights(const ModelSpec& spec, const RunConfig& config, at::Device device, Cut tp_rank = {});

  const std::shared_ptr<Sink>& frozen_sink() const { return frozen_.sink; }
  const std::shared_ptr<Sink>& shadow_sink() const { return shadow_.sink; }
  /// Takes the page faults of the first version, beside its transfer.
  void populate() const;
  void swap();

  /// Brings the weights to the device. Call it before the sampler decodes.
  void onload();
  /// Does nothing unless the parameters are to be offloaded.
  void offload();
  const Parameters& serving() const { return resident_ ? *resident_ : *serving_.weights; }
  /// Returns each copy that serving() can return until the next offload().
  std::vector<const Parameters*> copies() const;

 private:
  struct Copy {
    Copy(const ModelSpec& spec, const RunConfig& config, WeightOptions options, Subset subset, const Parameters* given);

    std::shared_ptr<Weights> weights;
    std::shared_ptr<Sink> sink;
  };

  const ModelSpec& spec_;
  WeightOptions options_, resident_options_;
  Copy frozen_, serving_, shadow_;
  std::unique_ptr<Weights> resident_;
};

}  // namespace troupe
