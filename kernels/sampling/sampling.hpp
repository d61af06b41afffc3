#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace at {
class Tensor;
}

namespace troupe {

struct Distribution {
  double temperature = 1;  // 0 takes the most likely token
  std::int64_t top_k = 0;  // 0 keeps all
  double top_p = 1;
  double min_p = 0;  // It is a fraction of the likeliest token's probability.
};

struct Draw {
  std::int32_t token = 0;
  /// It is over the whole vocabulary at the temperature (at 1 where that is 0), as the trainer computes it. Top-k,
  /// top-p and min-p do not change it, so the ratio of the two is 1 on policy.
  float logprob = 0;
};

/// One token to draw from a row of logits.
struct DrawOrder {
  std::int64_t row = 0;
  Distribution distribution;
  double uniform = 0;
};

/// Returns the token at quantile `uniform`, in [0, 1), of one row of logits. Throws if the logits are not finite.
Draw draw_token(std::span<const float> logits, const Distribution& distribution, double uniform);

/// Calls draw_token() for each order, from float32 logits [rows, vocabulary] on any device.
std::vector<Draw> draw_tokens(const at::Tensor& logits, std::span<const DrawOrder> orders);

/// Waits for the draws of gpu::draw_tokens(). Throws if their logits were not finite.
std::vector<Draw> draws_on_host(const at::Tensor& drawn);

namespace gpu {

/// Takes the bytes of DrawOrders on the device, and returns those of a Draw for each, as rows.
at::Tensor draw_tokens(const at::Tensor& logits, const at::Tensor& orders);

}  // namespace gpu
}  // namespace troupe
