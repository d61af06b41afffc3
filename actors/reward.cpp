// Consumes: finished groups, from the rollout workers.
// Produces: the same groups with rewards and advantages, for the coordinator.
// Waits for: the reward function.

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

class RewardRole : public Role<RewardActor> {
 public:
  static constexpr const char* name = "reward";

  explicit RewardRole(Role role) : Role(std::move(role)) {}

  Behavior start() {
    event("start");
    return {[this](Group& group) {
      try {
        score_group(plan().reward, group);
      } catch (const std::exception& error) {
        throw Error("row {} could not be scored: {}", group.request.row, error.what());
      }
      self_->send(cast_.coordinator, std::move(group));
    }};
  }
};

}  // namespace

RewardActor spawn_reward(caf::actor_system& system, const Cast& cast) {
  return spawn_role<RewardRole>(system, cast, 0);
}

}  // namespace troupe
