// Consumes: each task of a run with episodes, with the sampler that the coordinator has chosen; the samplers' answers.
// Produces: the task and its episodes' calls for that sampler; finished groups for the coordinator.
// Waits for: nothing. The HTTP server and the processes of the agent or the tools do, and send Work when they have
// news.

#include <map>

#include <caf/send.hpp>

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/gateway/agents.hpp>
#include <troupe/engine/tools/toolbox.hpp>

namespace troupe {
namespace {

constexpr double tick_seconds = 0.25;

class GatewayRole : public RoleActor<GatewayActor> {
 public:
  GatewayRole(RoleActor role, std::shared_ptr<const Plan> plan)
      : RoleActor(std::move(role)),
        plan_(std::move(plan)),
        episodes_(plan_->agent ? plan_->agent->episodes_at_once : INT64_MAX, config().run.seed,
                  [this](std::int64_t sampler, auto order) { send_any(samplers_.at(sampler), std::move(order)); }) {
    const auto wake = [self = GatewayActor(self_)] { caf::anon_send(self, Work{}); };
    if (!plan_->dialogue) throw Error("internal error: a run of episodes has no dialogue");
    const Dialogue& dialogue = *plan_->dialogue;
    const ModelSpec& spec = plan_->model.spec;
    if (plan_->agent) {
      const Session::Rules rules{dialogue, plan_->config, context_limit(config(), spec.context), spec.vocabulary};
      player_ = std::make_unique<Agents>(*plan_->agent, rules, plan_->needs_agents_score, episodes_, wake);
    } else {
      player_ = std::make_unique<Toolbox>(
          ToolEpisode::Rules{plan_->tools, dialogue, plan_->config, plan_->prompt_limit}, episodes_, wake);
    }
  }

  Behavior start() {
    event("start");
    self_->send(self_, Work{});
    return {
        [this](const Assignment& assignment, const caf::actor& sampler) {
          samplers_[assignment.sampler] = caf::actor_cast<RolloutActor>(sampler);
          handle([&] { episodes_.assign(assignment); });
        },
        [this](Cancel cancel) { handle([&] { episodes_.cancel(cancel); }); },
        [this](Hosting hosting) { handle([&] { episodes_.receive(hosting); }); },
        [this](Generated& answer) { handle([&] { episodes_.receive(std::move(answer)); }); },
        [this](Work) {
          if (self_->current_sender() == self_->ctrl()) self_->delayed_send(self_, timespan_of(tick_seconds), Work{});
          handle([&] {
            auto [events, failure] = player_->take();
            report(std::move(events), failure);
          });
        },
    };
  }

 private:
  void handle(const auto& work) {
    // Nobody wants the episodes once the job is stopping, and the checkpoint can use the cores.
    if (process().halting.stop_requested()) player_.reset();
    if (!player_) return;
    work();
    while (const auto episode = episodes_.start_next()) player_->play(*episode);
    for (Group& group : episodes_.take_finished()) self_->send(context_.coordinator, std::move(group));
    doing(!player_->is_busy() ? "" : plan_->agent ? "agent" : "tools");
  }

  std::shared_ptr<const Plan> plan_;
  std::map<std::int64_t, RolloutActor> samplers_;
  Episodes episodes_;
  std::unique_ptr<Player> player_;
};

}  // namespace

GatewayActor spawn_gateway(caf::actor_system& system, const RoleContext& context, std::shared_ptr<const Plan> plan) {
  return spawn_role<GatewayRole>(system, context, "gateway", 0, std::move(plan));
}

}  // namespace troupe
