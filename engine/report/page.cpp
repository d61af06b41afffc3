#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/report/advice.hpp>
#include <troupe/engine/report/charts.hpp>
#include <troupe/engine/report/learning.hpp>
#include <troupe/engine/report/page.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Runs = std::span<const History>;

constexpr std::string_view first_line = R"(<!doctype html><html lang="en" class="troupe-report">)";
constexpr const char* style =
#include <embedded/page.css.inc>
    ;

/// Returns both ends of a long text.
std::string shortened(const std::string& text) {
  constexpr std::size_t end = 400;
  if (text.size() < 3 * end) return text;
  return to_valid_utf8(text.substr(0, end) + "\n[...]\n" + text.substr(text.size() - end));
}

Html title_of(Runs runs, std::size_t index) {
  return html(R"(<b class="key {}"></b>{})", colour_of(index), runs[index].name);
}

/// Gives the means of the first and the last tenth.
std::string trend(const Curve& curve) {
  if (curve.empty()) return "-";
  const std::size_t count = (curve.size() + 9) / 10;
  const auto mean = [&](auto part) {
    double sum = 0;
    for (const auto& [step, value] : part) sum += value;
    return figure_text(sum / static_cast<double>(count));
  };
  return fmt::format("{} → {}", mean(std::span(curve).first(count)), mean(std::span(curve).last(count)));
}

Html summary(Runs runs, std::size_t index) {
  const History& run = runs[index];
  const double seconds = run.total("step_seconds");
  Html figures, notes;
  const auto add = [&](const std::string& name, const std::string& value) {
    figures += html("<div><dt>{}</dt><dd>{}</dd></div>", name, value);
  };
  add("steps", std::to_string(run.curve("step").size()));
  if (is_supervised_learning(run.config)) add("loss", trend(run.curve("loss")));
  if (!run.curve("teacher_kl").empty()) add("KL to the teacher", trend(run.curve("teacher_kl")));
  if (!run.curve("reward_mean").empty()) add("reward", trend(run.curve("reward_mean")));
  if (!run.curve("validation_loss").empty()) add("held-out", trend(run.curve("validation_loss")));
  if (!run.curve("validation").empty()) add("held-out", trend(run.curve("validation")));
  if (const Curve& skipped = run.curve("skipped_steps"); !skipped.empty() && skipped.back().second > 0) {
    add("without an update", fmt::format("{}", skipped.back().second));
  }
  add("time", clock_text(seconds));
  if (seconds > 0) {
    add("tokens/s", fmt::format("{:.0f}", run.total("completion_tokens") / seconds));
    add("trainer busy", fmt::format("{:.0f}%", 100 * run.share("trainer_busy_seconds")));
    if (!is_supervised_learning(run.config))
      add("samplers busy", fmt::format("{:.0f}%", 100 * run.share("rollout_busy_seconds")));
    for (const std::string& role : run.other_roles())
      add(role + " busy", fmt::format("{:.0f}%", 100 * run.share(role + "_busy_seconds")));
  }
  for (const std::string& advice : {learning_advice_for(run), advice_for(run)}) {
    if (!advice.empty()) notes += html(R"(<p class="advice">{}</p>)", advice);
  }
  for (const std::string& warning : run.warnings) notes += html(R"(<p class="warning">Warning: {}.</p>)", warning);
  for (const std::string& incident : run.incidents) notes += html(R"(<p class="note">{}</p>)", shortened(incident));
  if (const auto more = run.incident_count - std::ssize(run.incidents); more > 0) {
    notes += html(R"(<p class="note">events.jsonl has {} more of these.</p>)", more);
  }
  return html(R"(<article><h3>{}</h3><p class="note">{}, {}</p><dl>{}</dl>{}</article>)"
              "\n",
              title_of(runs, index), run.config.model.path, run.config.algorithm.name, figures, notes);
}

Html curves(Runs runs) {
  constexpr std::array charts{std::pair("reward_mean", "Reward"),
                              std::pair("validation", "Held-out reward"),
                              std::pair("validation_loss", "Held-out loss"),
                              std::pair("teacher_kl", "KL to the teacher"),
                              std::pair("validation_teacher_kl", "Held-out KL to the teacher"),
                              std::pair("value_loss", "The critic's loss"),
                              std::pair("explained_variance", "Variance that the critic explains"),
                              std::pair("entropy", "Entropy"),
                              std::pair("completion_length", "Tokens per completion"),
                              std::pair("episode/turns", "Turns per episode"),
                              std::pair("episode/branches", "Branches per episode"),
                              std::pair("episode/reused_share", "Share of context reused"),
                              std::pair("agent/seconds", "Seconds in the agent"),
                              std::pair("tools/calls", "Calls of tools per episode"),
                              std::pair("tools/errors", "Failed calls per episode"),
                              std::pair("tools/reward", "Reward from the tools"),
                              std::pair("equal_rewards", "Groups of equal rewards"),
                              std::pair("cut_off", "Share of samples cut off"),
                              std::pair("grad_norm", "Gradient norm"),
                              std::pair("loss", "Loss"),
                              std::pair("kl", "KL to the reference"),
                              std::pair("logprob_gap_mean", "Log-prob gap to sampler"),
                              std::pair("routing_mismatch", "Share of routes that differ"),
                              std::pair("expert_peak_load", "Peak load of an expert"),
                              std::pair("step_seconds", "Seconds per step"),
                              std::pair("clip_fraction", "Share of tokens clipped")};
  Html all;
  for (const auto& [key, title] : charts) all += line_chart(runs, key, title);
  std::set<std::string> shown;
  for (const History& run : runs) {
    for (const std::string& key : run.reward_figures()) {
      if (shown.insert(key).second) all += line_chart(runs, key, key);
    }
  }
  return all += staleness_chart(runs);
}

/// Shows an episode's first and last turns, each with what it added to the context.
Html turns_of(const Json& line) {
  constexpr std::size_t shown_at_each_end = 6;
  const Json& turns = line.at("turns");
  // A tool's error may quote a key, and the model may repeat it in any later turn.
  const bool hides_errors = number_in(line, "tools/errors") > 0;
  Html all;
  for (std::size_t i = 0; i < turns.size(); ++i) {
    const Json& turn = turns[i];
    if (hides_errors && i > 0 && text_in(turn, "context").find("Error: ") != std::string::npos)
      return all += html(R"(<p class="note">Error: see rollouts.jsonl for this and the turns after it</p>)");
    if (i >= shown_at_each_end && i + shown_at_each_end < turns.size()) {
      if (i == shown_at_each_end)
        all += html(R"(<p class="note">{} more turns</p>)", turns.size() - 2 * shown_at_each_end);
      continue;
    }
    const double branch = number_in(turn, "branch"), follows = number_in(turn, "follows");
    std::string place;
    if (branch > 0) place = fmt::format(", branch {}", branch + 1);
    if (i > 0 && (follows + 1 != static_cast<double>(i) || branch != number_in(turns[i - 1], "branch")))
      place += std::isnan(follows) ? ", from the prompt" : fmt::format(", from turn {}", follows + 1);
    all += html(R"(<p class="note">turn {}{}</p><pre><span class="context">{}</span>{}</pre>)", i + 1, place,
                shortened(text_in(turn, "context")), shortened(text_in(turn, "text")));
  }
  return all;
}

/// Shows the prompt, with its best and its worst sample.
Html group_of(const LoggedGroup& group) {
  const auto reward = [](const Json& line) { return std::fmax(number_in(line, "reward"), -HUGE_VAL); };
  const Json *best = &*std::ranges::max_element(group, {}, reward),
             *worst = &*std::ranges::min_element(group, {}, reward);
  if (worst == best) worst = &group.back();
  Html samples;
  for (const Json* line : {best, worst}) {
    const bool is_episode = line->contains("turns") && line->at("turns").is_array();
    samples += html(R"(<div class="sample"><b>{}</b><div>{}</div></div>)", figure_text(number_in(*line, "reward")),
                    is_episode ? turns_of(*line) : html("<pre>{}</pre>", shortened(text_in(*line, "text"))));
    if (worst == best) break;
  }
  const std::string answer = text_in(group[0], "answer");
  return html(R"(<p class="note">step {}, row {}{}{}</p><pre class="prompt">{}</pre>{})", number_in(group[0], "step"),
              number_in(group[0], "row"), answer.empty() ? "" : ", answer: ", shortened(answer),
              shortened(text_in(group[0], "prompt")), samples);
}

Html samples(const History& run) {
  Html all;
  for (const auto& [title, groups] : {std::pair("Early", &run.early), std::pair("Late", &run.late)}) {
    Html own;
    for (const LoggedGroup& group : *groups) own += group_of(group);
    if (!groups->empty()) all += html("<article><h3>{}</h3>{}</article>\n", title, own);
  }
  return all.markup.empty() ? all : html(R"(<div class="columns">{}</div>)", all);
}

/// Shows the keys that one run sets, or those in which several differ.
Html settings(Runs runs) {
  std::vector<Json> files;
  Html head, rows;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    files.push_back(to_run_file(runs[i].config));
    head += html("<th>{}</th>", title_of(runs, i));
  }
  const Json base = runs.size() == 1 ? to_run_file({}) : files.front();
  for (const auto& [section, keys] : base.items()) {
    if (!keys.is_object()) continue;
    for (const auto& [key, value] : keys.items()) {
      Html cells;
      bool differs = false;
      for (const Json& file : files) {
        const Json& own = file[section][key];
        differs = differs || own != value;
        // They are free-form, so they may hold what is not for a page that is passed on.
        const bool is_private =
            (key == "kwargs" || key == "parts" || key == "functions" || key == "url" || key == "command") &&
            !own.is_null();
        cells += html("<td>{}</td>", is_private ? "see config.json" : shortened(to_text(own)));
      }
      if (differs) rows += html("<tr><th>{}.{}</th>{}</tr>\n", section, key, cells);
    }
  }
  if (rows.markup.empty()) return {};
  return html(R"(<div class="wide"><table><tr><th></th>{}</tr>{}</table></div>)", head, rows);
}

Html section(std::string_view title, const Html& content) {
  return content.markup.empty() ? Html() : html("<section><h2>{}</h2>\n{}</section>\n", title, content);
}

Html for_each_run(Runs runs, Html (*part)(const History&)) {
  Html all;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const Html own = part(runs[i]);
    if (runs.size() > 1 && !own.markup.empty()) all += html("<h3>{}</h3>", title_of(runs, i));
    all += own;
  }
  return all;
}

}  // namespace

std::string report_page(const std::vector<fs::path>& run_folders) {
  std::vector<History> runs(run_folders.size());
  std::ranges::transform(run_folders, runs.begin(), read_history);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const auto same_name = [&](const fs::path& other) { return other.filename() == run_folders[i].filename(); };
    if (std::ranges::count_if(run_folders, same_name) > 1) runs[i].name = run_folders[i];
  }
  Html summaries;
  for (std::size_t i = 0; i < runs.size(); ++i) summaries += summary(runs, i);
  Html body = html(R"(<div class="columns">{}</div>)", summaries);
  if (const Html charts = curves(runs); !charts.markup.empty())
    body += section("By step", html(R"(<div class="charts">{}</div>)", charts));
  body += section("Timeline", for_each_run(runs, timeline_chart));
  body += section("Samples and their rewards", for_each_run(runs, samples));
  body += section(runs.size() == 1 ? "Settings" : "Settings that differ", settings(runs));
  const std::string title = runs.size() == 1 ? runs[0].name : fmt::format("{} runs", runs.size());
  return html(R"({}
<head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Troupe: {}</title><style>{}</style></head>
<body><h1>Troupe: {}</h1>
{}</body></html>
)",
              Html{std::string(first_line)}, title, Html{style}, title, body)
      .markup;
}

bool is_report(const fs::path& path) {
  std::string start(first_line.size(), '\0');
  std::ifstream(path).read(start.data(), std::ssize(start));
  return start == first_line;
}

}  // namespace troupe
