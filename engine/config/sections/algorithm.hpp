#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace troupe {

/// The run file's section `algorithm`. A key that is unset has the value of the preset `name`.
struct AlgorithmConfig {
  std::string name;
  std::int64_t group_size{};
  std::string advantage, loss, aggregation;
  std::optional<double> clip_low, clip_high, ratio_cap;
  std::optional<bool> dynamic_sampling;
  std::optional<std::int64_t> max_filtered, overlong_tokens;
  double overlong_penalty{};
  bool mask_cut_off{};
  double kl_coef{}, entropy_coef{};
  std::string kl_estimator, kl_in;
  std::optional<bool> decoupled;
  std::string importance_weight, importance_mask;
  std::optional<double> importance_cap;
  double mask_low{}, mask_high{};
  double gamma{}, lambda{};
  bool routing_replay{};
  double balance_coef{};
};

}  // namespace troupe
