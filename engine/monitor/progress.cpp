#include <algorithm>
#include <cmath>

#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/monitor/progress.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::size_t shown_examples = 4;

std::string figure(const Json& value) { return figure_text(value.is_number() ? value.get<double>() : NAN); }

/// Returns the figure of metrics.jsonl that shows best how a run is doing.
std::string figure_to_follow(const Plan& plan) {
  if (is_supervised_learning(plan.config)) return "loss";
  const bool is_taught = plan.config.algorithm.advantage == "none" && !plan.stage_models.empty();
  return plan.has_reward && !is_taught ? "reward_mean" : "teacher_kl";
}

/// Returns the main figure of a pass, and how many samples a mean reward is of, unless that is all.
std::string reward_of(const Json& figures) {
  if (figures.contains("best_by")) return fmt::format("{:.4f}", number_in(figures, main_figure(figures)));
  const Json &samples = figures.at("samples"), scored = figures.value("scored_samples", samples);
  const std::string reward = figure(figures.at("reward_mean"));
  return scored == samples ? reward
                           : fmt::format("{} ({} of {} samples scored)", reward, to_text(scored), to_text(samples));
}

/// Returns the mean reward, and with several samples pass@k for all of them.
std::string summary(const Json& figures) {
  std::string reward = reward_of(figures);
  const std::int64_t k = figures["samples"].get<std::int64_t>() / figures["prompts"].get<std::int64_t>();
  if (k == 1 || figures.contains("best_by")) return reward;
  const Json& judged = figures["judged_prompts"];
  return fmt::format("{}, pass@{} {}{}", reward, k, figure(figures["pass_at"][std::to_string(k)]),
                     judged == figures["prompts"] ? "" : fmt::format(" (of {} prompts)", to_text(judged)));
}

/// Returns the end of a text, on one line.
std::string tail(std::string_view text) {
  constexpr std::size_t bytes = 100;
  text = trim(text);
  if (text.size() <= bytes) return printable(text);
  text.remove_prefix(text.size() - bytes);
  while (!text.empty() && !first_char(text).valid) text.remove_prefix(1);
  return "..." + printable(text);
}

/// Returns the user's part of a rendered conversation, or else the whole prompt.
std::string_view question_of(std::string_view prompt) {
  constexpr std::string_view before = "user\n", after = "\nassistant\n";
  const auto start = prompt.rfind(before);
  if (start == std::string_view::npos || !prompt.ends_with(after)) return prompt;
  prompt.remove_prefix(start + before.size());
  return prompt.substr(0, prompt.rfind(after));
}

}  // namespace

Progress::Progress(const Plan& plan)
    : plan_(plan),
      view_(plan.start.position.step, plan.start.elapsed_seconds, plan.end.step, terminal_.unicode(),
            figure_to_follow(plan)) {
  terminal_.line(plan.evaluates ? fmt::format("scoring {} on {} held-out prompts", printable(plan.config.model.path),
                                              plan.held_out.size())
                                : describe_plan(plan));
}

void Progress::step(const Json& metrics, const StepReport& report) {
  view_.step(metrics);
  // A terminal keeps about ten lines, to show the trend above the live view.
  if (!terminal_.live() || report.step % std::max<std::int64_t>(1, plan_.end.step / 10) == 0) {
    terminal_.line(fmt::format("step {}/{}  {} {}  entropy {}  staleness {}  {}", report.step, plan_.end.step,
                               label_of(figure_to_follow(plan_)),
                               figure_text(number_in(metrics, figure_to_follow(plan_))), figure(metrics["entropy"]),
                               metrics["staleness_max"].get<std::int64_t>(), view_.times(metrics["elapsed_seconds"])));
  }
  if (!report.skipped.empty()) {
    terminal_.line(fmt::format("warning: step {} made no update ({} so far): {}", report.step, report.skipped_steps,
                               report.skipped));
  }
}

void Progress::held_out(const Json& result) {
  if (plan_.evaluates) return;
  terminal_.line(fmt::format("held-out {} after step {}: {}", label_of(main_figure(result)), to_text(result["step"]),
                             summary(result)));
  if (result.contains("best_by") || result.value("by_source", Json()).size() < 2) return;
  for (const auto& [source, own] : result["by_source"].items()) {
    terminal_.line(fmt::format("  {}: {}", printable(source), summary(own)));
  }
}

void Progress::event(const Event& event) {
  // A large job has hundreds of these, which the log keeps.
  constexpr int max_cluster_lines = 100;
  if (event.name == "stopping" || event.name == "reissued") terminal_.line(event.detail);
  if (event.name == "warning") terminal_.line("warning: " + event.detail);
  const bool of_call = event.name == "output" || event.name == "timeout";
  const bool routine =
      event.name == "joined" || event.name == "link" || event.name == "device" || event.name == "retry";
  if (routine && ++cluster_lines_ == max_cluster_lines)
    terminal_.line("further joins, links and retries are in events.jsonl");
  if ((routine && cluster_lines_ < max_cluster_lines) || event.name == "left" || event.name == "rerouted" ||
      event.name == "lost" || event.name == "restart" || event.name == "refused" || of_call) {
    terminal_.line(fmt::format("[{} {}] {}: {}", event.role, event.rank, event.name, event.detail));
  }
}

void Progress::status(const Status& status, const BusySeconds& busy) {
  if (!terminal_.live()) return;
  std::vector<Terminal::Row> rows = view_.rows(status, busy);
  if (plan_.evaluates) rows = {{{view_.times(status.elapsed_seconds)}}};
  terminal_.status(rows);
}

std::string compare_validations(const fs::path& run_folder, std::int64_t step) {
  const std::vector<Json> lines = read_validations(run_folder);
  if (lines.empty() || lines.back().at("step") != step) return "";
  const Json &before = lines.front(), &after = lines.back();
  const bool both = step > 0 && before.at("step") == 0 && before.at("checksum") == after.at("checksum");
  const auto answer = [](std::string_view when, const Json& example) {
    return fmt::format("  {:7} {}{}\n", when, tail(example.at("text").get<std::string>()),
                       example.contains("reward") ? fmt::format("  (reward {})", figure(example["reward"])) : "");
  };
  std::string text;
  for (std::size_t i = 0; i < std::min(shown_examples, after.value("examples", Json()).size()); ++i) {
    const Json& example = after["examples"][i];
    text += tail(question_of(example.at("prompt").get<std::string>())) + '\n';
    if (both) text += answer("before:", before.at("examples").at(i));
    text += answer("after:", example);
  }
  const std::string name = main_figure(after);
  const double sign = name == "reward_mean" ? 1 : -1;
  if (const BestVersion best = best_checkpoint(run_folder);
      best.step > 0 && best.step != step && !(sign * number_in(after, name) >= best.reward)) {
    text += fmt::format("best checkpoint: {}, with a held-out {} of {:.2f}\n",
                        checkpoint_of(run_folder, best.step).folder.string(), label_of(name), sign * best.reward);
  }
  return text + fmt::format("{} on {} held-out prompts: {}{} after step {}\n", label_of(name),
                            to_text(after.at("prompts")), both ? reward_of(before) + " before, " : "", reward_of(after),
                            to_text(after.at("step")));
}

}  // namespace troupe
