#include <algorithm>
#include <cmath>

#include <troupe/engine/stages/stage_work.hpp>

namespace troupe {

Channel channel_of(const RoleTable& roles, const std::string& stage) {
  return stage_channel(std::ranges::find(roles, stage, &RoleSpec::name) - roles.begin());
}

void run_built_in_stage(const RoleSpec& role, StageModel& model, Group& group) {
  if (role.head == RoleSpec::Head::value) {
    const std::vector<double> scores = model.scores(group);
    for (std::size_t i = 0; i < scores.size(); ++i) {
      if (!std::isnan(scores[i])) group.samples[i].details.push_back({role.name, scores[i]});
    }
  } else if (group.task.temperature > 0) {
    // Held-out samples of the likeliest tokens would say nothing of the divergence.
    std::vector<std::vector<float>> logprobs = model.logprobs(group);
    for (std::size_t i = 0; i < logprobs.size(); ++i) {
      group.samples[i].teacher_logprobs = std::move(logprobs[i]);
      group.samples[i].teacher_weight = static_cast<float>(role.weight);
    }
  }
}

Group run_stage(const std::function<void(Group&)>& stage, const Group& given) {
  Group group = given;
  stage(group);
  group.task = given.task;
  if (group.task.held_out) group.dropped.clear();
  const auto require = [&](bool holds, std::string_view flaw) {
    if (!holds) throw Error("in row {}, the stage has {}", given.task.row, flaw);
  };
  require(group.samples.size() == given.samples.size(),
          "added or removed a sample. To leave one out, set its reward to NaN");
  for (std::size_t i = 0; i < group.samples.size(); ++i) {
    const Trajectory &now = group.samples[i], &before = given.samples[i];
    require(std::tie(now.tokens, now.logprobs, now.versions, now.branches, now.routes, now.prompt_routes) ==
                std::tie(before.tokens, before.logprobs, before.versions, before.branches, before.routes,
                         before.prompt_routes),
            "changed a sample's tokens, log-probs, versions, branches or routes");
    require(std::ranges::equal(now.loss_mask, before.loss_mask, std::less_equal()),
            "unmasked a token, or changed the length of a mask");
    require(now.messages == before.messages && now.turns == before.turns,
            "changed the messages or the turns of an episode");
    for (const std::vector<float>* column : {&now.token_advantages, &now.teacher_logprobs}) {
      require((column->empty() || column->size() == now.tokens.size()) &&
                  std::ranges::all_of(*column, [](float one) { return std::isfinite(one); }),
              "set token_advantages or teacher_logprobs without a finite number for each token");
    }
    require(std::isfinite(now.teacher_weight), "set a teacher_weight that is not finite");
    require(
        now.advantage == before.advantage && now.penalty == before.penalty,
        "set a sample's advantage or penalty, which are worked out later. Change its reward or its token_advantages");
  }
  return group;
}

}  // namespace troupe
