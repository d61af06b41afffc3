#pragma once

#include <troupe/models/families/llama.hpp>

namespace troupe {

/// What the layers of experts in one model have in common.
struct Mixture {
  /// It has no parameters yet.
  Router router;
  std::int64_t units = 0, shared_units = 0;
  bool has_router_bias = false, has_shared_gate = false;
  /// These name the module in a layer, and its router and its shared expert within it.
  std::string module = "mlp", router_name = "gate", shared_name;
};

/// Reads the number of experts, under transformers' common name for it or else under `key`, and how many a token takes.
Router read_router(const ConfigReader& config, const std::string& key, std::int64_t experts, std::int64_t top_k);

/// Returns a layer's second block, and adds its parameters. Each matrix of all experts is one tensor.
Block add_experts(LlamaBuilder& model, std::int64_t layer, const Mixture& mixture);

}  // namespace troupe
