#include <algorithm>
#include <cmath>
#include <deque>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/monitor/trace.hpp>
#include <troupe/engine/report/history.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {
namespace {

constexpr std::size_t shown_steps = 8, shown_groups = 2, shown_incidents = 10, max_spans = 50000, max_staleness = 1024;
// So much of rollouts.jsonl is read at each end.
constexpr std::size_t sample_bytes = std::size_t{4} << 20;

void read_metrics(const fs::path& folder, History& run) {
  const auto add = [&](const std::string& key, double step, double value) {
    if (std::isfinite(step) && std::isfinite(value)) run.curves[key].emplace_back(step, value);
  };
  read_log(folder / "metrics.jsonl", [&](const Json& line) {
    const auto get = [&](const std::string& key) { return number_in(line, key); };
    const double step = get("step");
    for (const auto& [key, value] : line.items()) add(key, step, get(key));
    add("completion_length", step, get("completion_tokens") / get("samples"));
    if (is_supervised_learning(run.config)) {
      run.curves.erase("clip_fraction");
      return;
    }
    add("cut_off", step, get("cut_off_samples") / get("samples"));
    add("equal_rewards", step, equal_share(get("equal_reward_groups"), get("filtered_groups"), get("groups")));
    std::size_t staleness = 0;
    for (const Json& count : line.value("tokens_by_staleness", Json::array())) {
      if (!count.is_number() || staleness == max_staleness) break;
      if (staleness == run.tokens_by_staleness.size()) run.tokens_by_staleness.push_back(0);
      run.tokens_by_staleness[staleness++] += count.get<double>();
    }
  });
  read_log(folder / "validation.jsonl", [&](const Json& line) {
    add("validation", number_in(line, "step"), number_in(line, "reward_mean"));
    for (const std::string figure : {"loss", "teacher_kl"})
      add("validation_" + figure, number_in(line, "step"), number_in(line, figure));
  });
}

void read_events(const fs::path& folder, History& run) {
  std::string own_host;
  // A stored config has only the roles of the run file.
  const RoleTable roles(run.config);
  read_log(folder / "events.jsonl", [&](const Json& line) {
    const std::string name = text_in(line, "event"), role = text_in(line, "role"), host = text_in(line, "host");
    if (name == "start" && role == "monitor") own_host = host;
    if (const std::string detail = role == "tool"    ? "the tools keep failing: see events.jsonl"
                                   : role == "agent" ? "the agent has failed: see events.jsonl"
                                                     : text_in(line, "detail");
        name == "warning" && run.warnings.size() < shown_incidents && !lists(run.warnings, detail)) {
      run.warnings.push_back(detail);
    }
    if (name == "joined" && host != own_host) run.several_hosts = true;
    if (!lists({"lost", "restart", "failed", "damaged"}, name) ||
        std::cmp_greater(++run.incident_count, shown_incidents))
      return;
    // The failure of a reward, a tool or a program's role may quote its address, its command or its code.
    const RoleSpec* known = roles.find(role);
    const bool is_ours = name == "damaged" || (known != nullptr && known->kind != RoleKind::reward);
    run.incidents.push_back(fmt::format("{} {}, {}: {}", role, number_in(line, "rank"), name,
                                        is_ours ? text_in(line, "detail") : "see events.jsonl"));
  });
}

/// Takes steps from the middle of the run, where the pipeline neither fills nor drains.
void read_timeline(const fs::path& folder, History& run) {
  std::deque<Span> spans;
  read_spans(folder, [&](Span span) {
    if (spans.size() == max_spans) spans.pop_front();
    spans.push_back(std::move(span));
  });
  const auto is_step = [](const Span& span) { return span.name.starts_with("step "); };
  auto skipped = (std::ranges::count_if(spans, is_step) - static_cast<std::int64_t>(shown_steps)) / 2;
  for (const Span& span : spans) {
    if (!is_step(span) || skipped-- > 0) continue;
    // A gap between two steps is a pause before a resume.
    if (run.steps.size() == shown_steps || (!run.steps.empty() && span.begin > run.steps.back().end + 1e-3)) break;
    run.steps.push_back(span);
  }
  if (run.steps.empty()) return;
  std::ranges::copy_if(spans, std::back_inserter(run.spans), [&](const Span& span) {
    return !is_step(span) && span.end > run.steps.front().begin && span.begin < run.steps.back().end;
  });
}

std::vector<LoggedGroup> read_groups(const fs::path& path, std::size_t from) {
  std::vector<LoggedGroup> groups;
  const auto add = [&](Json line) {
    if (number_in(line, "sample") == 0) groups.emplace_back();
    for (const char* key : {"prompt_ids", "completion_ids", "logprobs", "versions", "loss_mask"}) line.erase(key);
    if (!groups.empty()) groups.back().push_back(std::move(line));
  };
  read_log(path, add, from, sample_bytes);
  return groups;
}

void read_samples(const fs::path& folder, History& run) {
  const fs::path path = folder / "rollouts.jsonl";
  if (!fs::exists(path)) return;
  run.early = read_groups(path, 0);
  run.early.resize(std::min(run.early.size(), shown_groups));
  const std::size_t size = fs::file_size(path);
  const std::vector<LoggedGroup> late = read_groups(path, size - std::min(size, sample_bytes));
  for (const LoggedGroup& group : std::span(late).last(std::min(late.size(), shown_groups))) {
    if (!run.early.empty() && number_in(group[0], "step") > number_in(run.early.back()[0], "step"))
      run.late.push_back(group);
  }
}

}  // namespace

const Curve& History::curve(const std::string& key) const {
  static const Curve none;
  const auto found = curves.find(key);
  return found == curves.end() ? none : found->second;
}

double History::total(const std::string& key) const {
  double sum = 0;
  for (const auto& [step, value] : curve(key)) sum += value;
  return sum;
}

std::vector<std::string> History::other_roles() const {
  constexpr std::string_view ending = "_busy_seconds";
  std::vector<std::string> roles;
  for (const auto& [key, points] : curves) {
    if (!key.ends_with(ending)) continue;
    std::string role = key.substr(0, key.size() - ending.size());
    if (!lists({trainer_role, sampler_role, reward_role, "gateway", "checkpoint"}, role))
      roles.push_back(std::move(role));
  }
  return roles;
}

std::vector<std::string> History::reward_figures() const {
  constexpr std::size_t most = 12;
  std::vector<std::string> keys;
  for (const auto& [key, points] : curves) {
    if (key.starts_with("reward/")) keys.push_back(key);
  }
  // The parts come before their own figures.
  std::ranges::stable_sort(keys, {}, [](const std::string& key) { return std::ranges::count(key, '/'); });
  keys.resize(std::min(keys.size(), most));
  return keys;
}

double History::share(const std::string& key) const { return std::fmin(1, total(key) / total("step_seconds")); }

History read_history(const fs::path& folder) {
  if (!fs::is_regular_file(folder / "config.json") ||
      !read_json_object(folder / "config.json").contains("format_version")) {
    throw InputError("{} is not a run folder. Give the run.dir of a run that has started", folder.string());
  }
  History run{(folder / "").parent_path().filename(), read_run_file(folder / "config.json")};
  for (const auto read : {read_metrics, read_events, read_timeline, read_samples}) read(folder, run);
  return run;
}

}  // namespace troupe
