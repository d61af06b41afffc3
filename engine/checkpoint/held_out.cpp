#include <map>
#include <set>

#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/checkpoint/logs.hpp>

namespace troupe {
namespace {

Json figures_of(const HeldOutScore& score, std::int64_t samples) {
  Json pass_at = Json::object();
  for (std::int64_t k = 1; k < samples; k *= 2) pass_at[std::to_string(k)] = score.pass_at(k);
  pass_at[std::to_string(samples)] = score.pass_at(samples);
  return {{"reward_mean", score.reward_mean()},
          {"prompts", score.prompts()},
          {"samples", score.samples()},
          {"scored_samples", score.scored()},
          {"judged_prompts", score.judged_prompts()},
          {"pass_at", pass_at}};
}

}  // namespace

Json held_out_figures(std::span<const Group> groups, const RunConfig::Validation& settings) {
  const std::int64_t samples = groups.front().task.samples;
  std::map<std::string, HeldOutScore> by_source;
  for (const Group& group : groups) {
    if (!group.task.source.empty()) by_source[group.task.source].add(group, settings);
  }
  Json figures = figures_of({groups, settings}, samples);
  figures["by_source"] = Json::object();
  for (const auto& [source, score] : by_source) figures["by_source"][source] = figures_of(score, samples);
  return figures;
}

std::string main_figure(const Json& line) { return line.value("best_by", "reward_mean"); }

std::vector<Json> read_validations(const fs::path& run_folder) {
  std::vector<Json> lines;
  read_log(run_folder / "validation.jsonl", [&](const Json& line) { lines.push_back(line); });
  return lines;
}

BestVersion best_checkpoint(const fs::path& run_folder, std::optional<std::uint64_t> checksum) {
  const std::vector<Json> lines = read_validations(run_folder);
  BestVersion best;
  for (const Json& line : lines) {
    const bool compares = line.at("checksum") == (checksum ? Json(*checksum) : lines.back().at("checksum"));
    const std::int64_t samples = line.value("samples", 0), scored = line.value("scored_samples", samples);
    const std::string figure = main_figure(line);
    if (compares && (figure != "reward_mean" || is_representative(scored, samples)) &&
        fs::exists(checkpoint_of(run_folder, line.at("step")).folder)) {
      best.consider(line.at("step"), (figure == "reward_mean" ? 1 : -1) * number_in(line, figure));
    }
  }
  return best;
}

std::vector<std::int64_t> best_steps(const fs::path& run_folder, std::optional<std::uint64_t> except) {
  std::set<std::uint64_t> checksums;
  for (const Json& line : read_validations(run_folder)) checksums.insert(line.at("checksum").get<std::uint64_t>());
  std::vector<std::int64_t> steps;
  for (const std::uint64_t checksum : checksums) {
    if (checksum != except) steps.push_back(best_checkpoint(run_folder, checksum).step);
  }
  return steps;
}

}  // namespace troupe
