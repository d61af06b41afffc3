#include <cmath>

#include <troupe/engine/checkpoint/source_state.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {
namespace {

/// JSON has null for a number that is not finite.
double reward_from(const Json& value) { return value.is_null() ? NAN : value.get<double>(); }

Json json_of(const Trajectory& sample) {
  Json branches = Json::array();
  for (const auto [first, parent] : sample.branches) branches.push_back({first, parent});
  return {{"tokens", sample.tokens}, {"logprobs", sample.logprobs}, {"loss_mask", sample.loss_mask},
          {"branches", branches},    {"text", sample.text},         {"reward", sample.reward}};
}

Trajectory sample_from(const Json& object) {
  Trajectory sample{.text = object.at("text"), .reward = reward_from(object.at("reward"))};
  object.at("tokens").get_to(sample.tokens);
  object.at("logprobs").get_to(sample.logprobs);
  object.at("loss_mask").get_to(sample.loss_mask);
  for (const Json& branch : object.at("branches")) sample.branches.push_back({branch.at(0), branch.at(1)});
  return sample;
}

}  // namespace

void write_source_state(const fs::path& folder, const SourceState& state) {
  if (!state.has_saved) return;
  Json picks = Json::array(), results = Json::array();
  for (const auto& [index, pick] : state.open) {
    Json samples = Json::array();
    for (const Trajectory& sample : pick.samples) samples.push_back(json_of(sample));
    picks.push_back(
        {{"index", index}, {"row", pick.row}, {"json", pick.json}, {"prompt", pick.prompt}, {"samples", samples}});
  }
  for (const auto& [before, result] : state.due) {
    results.push_back({{"before", before},
                       {"index", result.index},
                       {"row", result.row},
                       {"rewards", result.rewards},
                       {"dropped", result.dropped}});
  }
  write_file(folder / "source.json", to_text({{"next", state.next}, {"picks", picks}, {"results", results}}) + '\n');
  write_file(folder / "source.bin", state.saved);
}

SourceState read_source_state(const fs::path& folder) {
  const fs::path path = folder / "source.json";
  if (!fs::exists(path)) return {};
  try {
    const Json file = Json::parse(read_file(path));
    SourceState state{true, read_file(folder / "source.bin"), file.at("next")};
    for (const Json& object : file.at("picks")) {
      Pick pick{object.at("row"), object.at("json"), object.at("prompt").get<std::vector<std::int32_t>>()};
      for (const Json& sample : object.at("samples")) pick.samples.push_back(sample_from(sample));
      state.open.push_back({object.at("index"), std::move(pick)});
    }
    for (const Json& object : file.at("results")) {
      TaskResult result{object.at("index"), object.at("row"), {}, object.at("dropped")};
      for (const Json& reward : object.at("rewards")) result.rewards.push_back(reward_from(reward));
      state.due.push_back({object.at("before"), std::move(result)});
    }
    return state;
  } catch (const Json::exception& error) {
    throw InputError("{} is damaged: {}", path.string(), error.what());
  }
}

}  // namespace troupe
