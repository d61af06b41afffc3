// Consumes: finished groups, and with tools each turn of an episode, from the rollout workers.
// Produces: the same groups with rewards, for the coordinator, in the order in which they are scored; replies to turns.
// Waits for: nothing. The threads and processes of rewards and tools do, and send Work when they have news.

#include <optional>

#include <caf/send.hpp>

#include <troupe/actors/role.hpp>
#include <troupe/engine/reward/scorer.hpp>
#include <troupe/engine/tools/toolbox.hpp>

namespace troupe {
namespace {

class RewardRole : public Role<RewardActor> {
 public:
  RewardRole(Role role, std::shared_ptr<const Plan> plan) : Role(std::move(role)), plan_(std::move(plan)) {
    const auto wake = [self = RewardActor(self_)] { caf::anon_send(self, Work{}); };
    scorer_.emplace(
        plan_->reward, reward_config(*plan_),
        [tokenizer = setup().model.tokenizer](auto ids, bool skip_special) {
          return tokenizer.decode(ids, skip_special);
        },
        wake);
    if (const auto& dialogue = plan_->dialogue) toolbox_.emplace(plan_->tools, *dialogue, plan_->config.tools, wake);
  }

  Behavior start() {
    event("start");
    return {
        [this](Group& group) {
          end_if_stopping();
          if (!scorer_) return;
          count_open(1);
          scorer_->submit(std::move(group));
        },
        [this](Turn& turn) {
          end_if_stopping();
          const auto answer = [this, worker = sender<RolloutActor>()](Reply reply) {
            count_open(-1);
            self_->send(worker, std::move(reply));
          };
          if (!toolbox_) return;
          count_open(1);
          toolbox_->submit(std::move(turn), answer);
        },
        [this](Work) {
          end_if_stopping();
          if (toolbox_) report(toolbox_->take());
          if (!scorer_) return;
          Scorer::News news = scorer_->take();
          count_open(-std::ssize(news.scored));
          for (Group& group : news.scored) self_->send(cast_.coordinator, std::move(group));
          report(std::move(news));
        },
    };
  }

 private:
  /// Nobody wants the results then, and the checkpoint can use the cores.
  void end_if_stopping() {
    if (!process().halting.stop_requested()) return;
    scorer_.reset();
    toolbox_.reset();
  }

  void count_open(std::int64_t change) {
    open_ += change;
    doing(open_ > 0 ? "score" : "");
  }

  void report(auto news) {
    for (Event& event : news.events) {
      if (event.pid != 0) event.host = host_name();
      self_->send(cast_.monitor, stamped(std::move(event)));
    }
    if (!news.failure.empty()) throw Error("{}", news.failure);
  }

  std::shared_ptr<const Plan> plan_;
  std::optional<Scorer> scorer_;
  std::optional<Toolbox> toolbox_;
  /// Groups and turns.
  std::int64_t open_ = 0;
};

}  // namespace

RewardActor spawn_reward(caf::actor_system& system, const Cast& cast, std::shared_ptr<const Plan> plan) {
  return spawn_role<RewardRole>(system, cast, "reward", 0, std::move(plan));
}

}  // namespace troupe
