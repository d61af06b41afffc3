#include <algorithm>
#include <numeric>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/plan/layout.hpp>
#include <troupe/engine/plan/other_models.hpp>
#include <troupe/engine/stages/classifier_input.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/models/share.hpp>

namespace troupe {
namespace {

Model open_stage_model(const RoleSpec& role) {
  Model model = open_any_model(role.model, role.revision);
  if (role.head == RoleSpec::Head::vocabulary && model.spec.has_value_head)
    throw InputError("it is a classifier, and a teacher is a language model");
  if (role.head == RoleSpec::Head::value && !model.spec.has_value_head) {
    throw InputError("it has no tensor score.weight. Give a sequence-classification model with one label");
  }
  return model;
}

/// The other model may have further tokens, which the policy never writes.
void check_same_ids(const Tokenizer& policy, const Tokenizer& other) {
  std::vector<std::int32_t> ids(policy.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto differs =
      std::ranges::find_if(ids, [&](std::int32_t id) { return policy.token_bytes(id) != other.token_bytes(id); });
  constexpr std::string_view mend = "Its tokenizer must give the ids that the policy's does";
  if (differs != ids.end()) {
    throw InputError("it has {} as token {}, and the policy {}. {}", to_text(other.token_bytes(*differs)), *differs,
                     to_text(policy.token_bytes(*differs)), mend);
  }
  const std::string all = policy.decode(ids, false);
  if (policy.encode(all, false) != other.encode(all, false))
    throw InputError("it splits text into other tokens than the policy. {}", mend);
}

void check_reads_samples(const Plan& plan, const Model& model) {
  check_same_ids(plan.model.tokenizer, model.tokenizer);
  const std::int64_t tokens = plan.agent
                                  ? context_limit(plan.config, plan.model.spec.context)
                                  : plan.prompts.longest_of_all() +
                                        (is_supervised_learning(plan.config) ? 0 : plan.config.rollout.max_new_tokens);
  if (tokens > model.spec.context) {
    throw InputError("it has {} positions, and a prompt with its sample may have {} tokens. Lower {}",
                     model.spec.context, tokens,
                     plan.agent ? "agent.max_context_tokens" : "data.max_prompt_tokens or rollout.max_new_tokens");
  }
}

void check_reads_text(Plan& plan, const std::string& role, const Model& classifier) {
  const ClassifierInput input(classifier, plan.date);
  if (plan.train.size() == 0 || plan.agent) return;
  input.encode(group_of({}, PromptOrder(plan.train, false, 0).at(0).prompt).task, {.text = "?"});
  if (const std::int64_t tokens = plan.prompts.longest_of_all() + plan.config.rollout.max_new_tokens;
      tokens > classifier.spec.context) {
    plan.warnings.push_back(fmt::format(
        "{} has {} positions, and a prompt with its sample may have about {} tokens. A longer one gets no score", role,
        classifier.spec.context, tokens));
  }
}

auto naming(const RunConfig& config, std::string_view role, std::string_view path, const auto& work) try {
  return work();
} catch (const InputError& error) {
  throw InputError("{}: {} ({}): {}", config.source, role, path, error.what());
}

}  // namespace

std::map<std::string, Model> open_stage_models(const RunConfig& config) {
  std::map<std::string, Model> models;
  for (const RoleSpec& role : RoleTable(config)) {
    if (role.model.empty()) continue;
    models.emplace(role.name, naming(config, role.name, role.model, [&] { return open_stage_model(role); }));
  }
  return models;
}

Checksums checksums_of_roles(const RunConfig& config, const std::map<std::string, Model>& models) {
  constexpr std::size_t bytes_per_tensor = 4096;
  Checksums all;
  for (const RoleSpec& role : RoleTable(config)) {
    if (role.kind == RoleKind::source || (role.kind == RoleKind::stage && !role.is_built_in)) {
      std::string& names = all[own_roles_entry];
      names += (names.empty() ? "" : ", ") + role.name;
    }
    if (role.model.empty()) continue;
    const Model& model = models.at(role.name);
    std::vector<std::uint64_t> parts{checksum(std::as_bytes(std::span(model.config)))};
    for (const TensorSource& tensor : model.weights) {
      std::vector<std::byte> start(std::min(tensor.bytes, bytes_per_tensor));
      tensor.read(0, start);
      parts.push_back(checksum(start));
    }
    // A resume may rename a teacher, but not move it.
    all[role.is_built_in ? "the model " + role.model : "the model of " + role.name] =
        fmt::format("{:016x}", checksum(std::as_bytes(std::span(parts))));
  }
  return all;
}

void check_other_models(Plan& plan) {
  const RunConfig& config = plan.config;
  if (plan.critic) {
    naming(config, "critic", config.critic.path.empty() ? config.model.path : config.critic.path, [&] {
      check_reads_samples(plan, *plan.critic);
      check_trainer_layout(config.trainer, plan.critic->spec, "");
    });
  }
  const RoleTable roles(config);
  for (const auto& [role, model] : plan.stage_models) {
    naming(config, role, roles.at(role).model,
           [&] { model.spec.has_value_head ? check_reads_text(plan, role, model) : check_reads_samples(plan, model); });
  }
}

}  // namespace troupe
