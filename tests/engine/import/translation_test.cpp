#include <set>
#include <sstream>

#include <catch2/catch_test_macros.hpp>

#include <troupe/engine/config/peer_names.hpp>
#include <troupe/engine/import/translation.hpp>
#include <troupe/io/error.hpp>

using namespace troupe;

namespace {

/// What the import makes of a job with one setting.
struct Outcome {
  bool is_known = false;
  /// These are the account's lines that name the keys which the setting has set.
  std::string carried;
};

/// Tries a value of each type with each trainer, since the table of names has neither.
Outcome outcome_of(const std::string& name, const std::vector<std::string>& trainers) {
  Outcome outcome;
  for (const std::string& trainer : trainers) {
    for (const Json& value : Json::parse(R"([2, 0.5, true, false, "a/b", [0.5, 0.5], {}])")) {
      Json settings = value.is_object() ? Json{{name + ".a", 1}} : Json{{name, value}};
      if (trainer == "verl") settings.emplace("reward.custom_reward_function.path", "reward.py");
      std::istringstream account;
      try {
        account.str(translate({.trainer = trainer, .settings = settings}, "/").account());
      } catch (const InputError&) {
        // Only a setting that is read can be refused.
        outcome.is_known = true;
        continue;
      }
      if (account.view().find("does not know") == std::string_view::npos) outcome.is_known = true;
      for (std::string line; std::getline(account, line);) {
        if (line.starts_with("  " + name + '=') && line.find(" -> ") != std::string::npos) outcome.carried += line;
      }
    }
  }
  return outcome;
}

}  // namespace

TEST_CASE("the import knows each name of verl and TRL that has a suggestion, and sets the key that is suggested") {
  // For these, the suggestion is what a person would write, where the import sets other keys or cannot read Python.
  const std::set<std::string_view> by_hand{"reward_funcs",
                                           "reward_model_name_or_path",
                                           "environment_factory",
                                           "model_init_kwargs",
                                           "per_device_train_batch_size",
                                           "trainer.nnodes",
                                           "algorithm.adv_estimator",
                                           "actor_rollout_ref.actor.use_kl_loss"};
  int carried = 0;
  const auto check = [&](std::string_view name, std::string_view key, const std::vector<std::string>& trainers) {
    if (name.empty() || by_hand.contains(name)) return;
    const Outcome outcome = outcome_of(std::string(name), trainers);
    CAPTURE(name, key, outcome.carried);
    CHECK(outcome.is_known);
    if (outcome.carried.empty()) return;
    CHECK(outcome.carried.find(fmt::format(" {}=", key)) != std::string::npos);
    ++carried;
  };
  for (const auto& [key, verl, trl] : peer_names()) {
    check(verl, key, {"verl"});
    check(trl, key, {"grpo", "sft", "distillation"});
  }
  CHECK(carried > 80);
}
