#pragma once

#include <span>

#include <troupe/engine/rollout/page_pool.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// The route of each token in the KV cache. It lies with the token's page, so a prompt that shares pages has the routes
/// that those were computed with.
///
/// Routes travel with the trajectory, for the prompt too, at two bytes for each chosen expert. Prompts that begin alike
/// share rows of a micro-batch only as far as their routes agree. In an episode, a token keeps its first route, even if
/// a later turn computes it again.
class RouteStore {
 public:
  explicit RouteStore(RoutingSpec routing) : routing_(routing) {}

  /// `routes` has those of each row of the step.
  void store(const PagedBatch& batch, std::span<const std::uint16_t> routes);
  /// Returns the routes of the last `count` tokens of a whole prompt.
  std::vector<std::uint16_t> of_prompt(const PageList& prompt, std::int64_t count) const;

 private:
  RoutingSpec routing_;
  std::vector<std::uint16_t> by_slot_;
};

}  // namespace troupe
