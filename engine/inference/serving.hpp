#pragma once

#include <functional>

#include <troupe/engine/inference/inference.hpp>

namespace troupe {

struct ServingHooks {
  /// It gets the gateway's URL, once requests are answered.
  std::function<void(const std::string& url)> listening;
  std::function<void(const std::string& text)> warn;
  /// It is asked several times a second.
  std::function<bool()> is_over;
};

/// Runs the gateway for whoever has the key, as config.gateway says, with a sampler on the calling thread. Throws
/// InputError before it listens.
void serve(const Model& model, RunConfig config, c10::Device device, const std::string& key, const ServingHooks& hooks);

}  // namespace troupe
