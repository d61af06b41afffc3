#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/plan/setup.hpp>

namespace troupe {

SetupText text_of(const Setup& setup) {
  const auto& [config, model, start, end, prompts, has_tools, base_dtype, own, evaluates] = setup;
  return {to_text(to_run_file(config)), text_of(model), start, end, prompts, has_tools,
          own.loss != nullptr,          base_dtype};
}

Setup setup_from(const SetupText& text, LossFunction own_loss) {
  const auto& [config, model, start, end, prompts, has_tools, has_own_loss, base_dtype] = text;
  Setup setup{from_run_file(parse_json(config, "the job's settings")),
              model_from(model),
              start,
              end,
              prompts,
              has_tools,
              base_dtype,
              {.loss = std::move(own_loss)}};
  setup.model.spec = as_trained(setup.model.spec, setup.config);
  return setup;
}

}  // namespace troupe
