// Consumes: finished groups from the coordinator.
// Produces: the same groups with rewards, for the coordinator, in the order in which they are scored.
// Waits for: nothing. The reward's threads and processes do, and send Work when they have news.

#include <optional>

#include <caf/send.hpp>
#include <fmt/ranges.h>

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/reward/outage_watch.hpp>
#include <troupe/engine/reward/scorer.hpp>

namespace troupe {
namespace {

OutageWatch::Options outage_options(const Plan& plan) {
  std::vector<std::string> names;
  names.reserve(plan.reward.parts.size());
  for (const RewardPart& part : plan.reward.parts) names.push_back(to_text(part.settings.name));
  // This time is well within the stall limit, whose message could not name the cause.
  return {fmt::format("the reward{}{}", names.empty() ? "" : " ", fmt::join(names, " + ")), plan.config.reward.retries,
          plan.config.run.stall_seconds / 3};
}

class RewardRole : public RoleActor<RewardActor> {
 public:
  RewardRole(RoleActor role, std::shared_ptr<const Plan> plan) : RoleActor(std::move(role)), plan_(std::move(plan)) {
    const auto wake = [self = RewardActor(self_)] { caf::anon_send(self, Work{}); };
    scorer_.emplace(
        plan_->reward, reward_config(*plan_),
        [tokenizer = setup().model.tokenizer](auto ids, bool skip_special) {
          return tokenizer.decode(ids, skip_special);
        },
        wake);
  }

  Behavior start() {
    event("start");
    self_->send(context_.coordinator, Joined{name(), rank()});
    self_->send(context_.coordinator, Ready{name(), rank()});
    return {
        [this](Group& group) {
          end_if_stopping();
          if (!scorer_) return;
          source_of(group).watch.remember(group);
          ++open_groups_;
          scorer_->submit(std::move(group));
          show_activity();
        },

        [this](Work) {
          end_if_stopping();
          if (!scorer_) return;
          Scorer::News news = scorer_->take();
          open_groups_ -= std::ssize(news.scored);
          report(std::move(news.events), news.failure);
          for (Group& group : news.scored) {
            DataSource& source = source_of(group);
            follow(source, source.watch.scored(std::move(group), steady_seconds()));
          }
          for (auto& [name, source] : sources_) {
            if (steady_seconds() < source.probe_at) continue;
            source.probe_at = HUGE_VAL;
            follow(source, source.watch.probe());
          }
          show_activity();
        },
    };
  }

 private:
  struct DataSource {
    OutageWatch watch;
    double probe_at = HUGE_VAL;
  };

  /// Once the job is stopping nobody wants the results, and the checkpoint can use the cores.
  void end_if_stopping() {
    if (process().halting.stop_requested()) scorer_.reset();
  }

  DataSource& source_of(const Group& group) {
    // Each data source keeps a group to probe with, so any further sources share one entry.
    constexpr std::size_t max_sources = 64;
    const bool has_own = sources_.contains(group.task.source) || sources_.size() < max_sources;
    const std::string name = has_own ? group.task.source : "";
    if (!sources_.contains(name)) sources_.emplace(name, DataSource{OutageWatch(outage_options(*plan_))});
    return sources_.at(name);
  }

  void follow(DataSource& source, OutageWatch::Orders orders) {
    if (!orders.failure.empty()) throw Error("{}", orders.failure);
    for (Group& group : orders.to_pass_on) self_->send(context_.coordinator, std::move(group));
    open_groups_ += std::ssize(orders.to_score);
    for (Group& group : orders.to_score) {
      if (scorer_) scorer_->submit(std::move(group));
    }
    if (orders.pause_seconds) {
      source.probe_at = steady_seconds() + *orders.pause_seconds;
      self_->delayed_send(self_, timespan_of(*orders.pause_seconds + 0.001), Work{});
    }
    show_activity();
  }

  void show_activity() { doing(open_groups_ > 0 ? "score" : ""); }

  std::shared_ptr<const Plan> plan_;
  std::optional<Scorer> scorer_;
  std::map<std::string, DataSource> sources_;
  std::int64_t open_groups_ = 0;
};

}  // namespace

RewardActor spawn_reward(caf::actor_system& system, const RoleContext& context, std::shared_ptr<const Plan> plan) {
  return spawn_role<RewardRole>(system, context, reward_role, 0, std::move(plan));
}

}  // namespace troupe
