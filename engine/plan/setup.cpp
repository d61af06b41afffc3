#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/plan/setup.hpp>

namespace troupe {

SetupText text_of(const Setup& setup) {
  SetupText text{to_text(to_run_file(setup.config)),
                 text_of(setup.model),
                 setup.start,
                 setup.end,
                 setup.prompts,
                 setup.max_episodes,
                 setup.own.loss != nullptr,
                 setup.base_dtype,
                 setup.config.composition};
  text.start.source = {};
  if (setup.critic) (text.critic = text_of(*setup.critic)).files.clear();
  for (const auto& [role, model] : setup.stage_models) text.stage_models.push_back({role, text_of(model)});
  text.date = std::chrono::sys_days(setup.date).time_since_epoch().count();
  return text;
}

Setup setup_from(const SetupText& text, LossFunction own_loss) {
  Setup setup{from_run_file(parse_json(text.config, "the job's settings")),
              model_from(text.model),
              text.start,
              text.end,
              text.prompts,
              text.max_episodes,
              text.base_dtype,
              {.loss = std::move(own_loss)}};
  setup.config.composition = text.composition;
  setup.model.spec = as_trained(setup.model.spec, setup.config);
  if (!text.critic.config.empty())
    setup.critic = std::make_shared<Model>(Model{{}, spec_from(text.critic), setup.model.tokenizer});
  for (const auto& [role, model] : text.stage_models) setup.stage_models.emplace(role, model_from(model));
  setup.date = std::chrono::sys_days(std::chrono::days(text.date));
  return setup;
}

}  // namespace troupe
