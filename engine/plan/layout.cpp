#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/plan/layout.hpp>
#include <troupe/models/share.hpp>

namespace troupe {

void check_trainer_layout(const RunConfig::Trainer& trainer, const ModelSpec& spec, const std::string& source) {
  check_tensor_parallel(spec, trainer.tensor_parallel, source + "trainer.tensor_parallel");
  check_expert_parallel(spec, trainer.expert_parallel, source + "trainer.expert_parallel");
  check_context_parallel(share_of(spec, {0, trainer.tensor_parallel}), trainer.context_parallel,
                         source + "trainer.context_parallel");
}

void check_layout(const RunConfig& config, const ModelSpec& spec) {
  if (spec.routing.layers == 0 && (config.trainer.expert_parallel > 1 || config.algorithm.balance_coef > 0)) {
    throw InputError("{}: the model has no experts. Remove {}", config.source,
                     config.trainer.expert_parallel > 1 ? "trainer.expert_parallel" : "algorithm.balance_coef");
  }
  check_trainer_layout(config.trainer, spec, config.source + ": ");
  if (!is_supervised_learning(config))
    check_tensor_parallel(spec, config.rollout.tensor_parallel, config.source + ": rollout.tensor_parallel");
}

}  // namespace troupe
