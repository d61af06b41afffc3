// This file has the rewards that run outside this process: a Python function, a program, a server and a judge.

#include <atomic>
#include <cmath>

#include <fmt/ranges.h>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/reward/grader.hpp>
#include <troupe/engine/reward/judge.hpp>
#include <troupe/engine/reward/protocol.hpp>
#include <troupe/io/calls/process_tree.hpp>
#include <troupe/io/calls/python.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/net/http.hpp>
#include <troupe/io/net/http_pool.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::int64_t default_processes = 8, default_concurrency = 64;

constexpr std::string_view python_service =
#include <embedded/python_reward.py.inc>
    ;

ProcessPool::Options python_options(const RewardConfig& part, const RunConfig& config, const Sources& sources = {}) {
  return python_pool(part.interpreter, python_service,
                     {{"path", part.path},
                      {"module", part.module},
                      {"function", part.function},
                      {"signature", part.signature},
                      {"kwargs", part.kwargs.text},
                      {"folder", fs::absolute(config.source).parent_path().string()},
                      {"prompt_field", config.data.prompt_field},
                      {"answer_field", config.data.answer_field},
                      {"chat", config.data.chat || !config.data.system_prompt.empty()},
                      {"system_prompt", config.data.system_prompt},
                      {"steps", config.trainer.steps.value_or(0)}},
                     sources);
}

RewardPart python_part(const RewardConfig& settings, const RunConfig& config) {
  if (std::error_code unknown; !settings.path.empty() && !fs::is_regular_file(settings.path, unknown)) {
    throw InputError("reward.path: there is no file {}. Check the path", settings.path);
  }
  const CallResult result = call_once(python_options(settings, config), R"({"describe": true})", Call().seconds);
  const std::string what = fmt::format("{} of {}{}", settings.function, settings.path, settings.module);
  if (result.kind != CallResult::Kind::answered) {
    throw InputError("the reward {} does not load in {} (reward.interpreter):\n{}", what, settings.interpreter,
                     result.problem);
  }
  const std::string signature = result.answer.at("signature");
  const bool awaited = result.answer.at("awaited");
  return {.settings = settings,
          .batched = signature != "verl",
          .awaited = awaited,
          .description = fmt::format("{}, {}with the {} signature", what, awaited ? "async, " : "", signature),
          .sources = result.answer.at("sources").get<Sources>()};
}

std::string token_of(const RewardConfig& part) {
  if (part.token_variable.empty()) return "";
  const std::string token(trim(environment(part.token_variable.c_str())));
  if (token.empty() || token.find_first_of("\r\n") != std::string::npos) {
    throw InputError("reward.token_variable names {}, which holds no token. Export it", to_text(part.token_variable));
  }
  return token;
}

/// `read` gives the scores in an answer.
Verdict verdict_of(const CallResult& result, std::size_t first, std::size_t count, const auto& read) {
  if (result.kind == CallResult::Kind::timed_out) return {first, std::vector(count, Score{.timed_out = true})};
  if (result.kind != CallResult::Kind::answered)
    return {.problem = result.problem.empty() ? "it failed" : result.problem};
  try {
    Verdict verdict{first, read(result.answer)};
    ensure(verdict.scores.size() == count, "each completion has a score");
    return verdict;
  } catch (const std::exception& error) {
    return {.problem = error.what()};
  }
}

template <class Pool>
class OutsideGrader final : public Grader {
 public:
  OutsideGrader(RewardPart part, PromptText prompt_text, Pool::Options options)
      : part_(std::move(part)), prompt_text_(std::move(prompt_text)), pool_(std::move(options)) {}

  void score(const std::shared_ptr<const Group>& group, const Done& done) override {
    const std::size_t count = part_.batched ? group->samples.size() : 1;
    const auto read = [lists_scores = part_.settings.type == "python"](const Json& answer) {
      if (!lists_scores) return std::vector{score_from(answer)};
      std::vector<Score> scores;
      for (const Json& score : answer.at("scores")) scores.push_back(score_from(score));
      return scores;
    };
    for (std::size_t first = 0; first < group->samples.size(); first += count) {
      pool_.call({[this, group, first] { return request_text(part_, *group, first, prompt_text_); },
                  part_.settings.timeout_seconds,
                  [=](const CallResult& result) { done(verdict_of(result, first, count, read)); }});
    }
  }

 private:
  const RewardPart part_;
  const PromptText prompt_text_;
  // The pool comes last, since its thread reads the other members.
  Pool pool_;
};

class JudgeGrader final : public Grader {
 public:
  JudgeGrader(RewardPart part, PromptText prompt_text, HttpPool::Options options)
      : part_(std::move(part)),
        judge_(part_.settings),
        prompt_text_(std::move(prompt_text)),
        notify_(options.notify),
        pool_(std::move(options)) {}

  void score(const std::shared_ptr<const Group>& group, const Done& done) override try {
    const auto read = [this](const Json& answer) { return std::vector{score_of(Judge::reply_in(answer))}; };
    const std::string prompt = prompt_text_(group->task.prompt, /*skip_special=*/true);
    for (std::size_t i = 0; i < group->samples.size(); ++i) {
      pool_.call({[body = judge_.request(group->task, group->samples[i], prompt, part_.text_of(group->samples[i]))] {
                    return body;
                  },
                  part_.settings.timeout_seconds,
                  [=](const CallResult& result) { done(verdict_of(result, i, 1, read)); }});
    }
  } catch (const Error& error) {
    done({.problem = error.what()});
  }

 private:
  Score score_of(const std::string& reply) {
    constexpr std::size_t shown_bytes = 150;
    Score score = judge_.score(reply);
    if (std::isnan(score.value) && !has_warned_.exchange(true)) {
      const std::string end = to_valid_utf8(reply.substr(reply.size() - std::min(reply.size(), shown_bytes)));
      notify_({.name = "warning",
               .text = fmt::format("reward.pattern finds no number in the judge's reply that ends \"{}\"",
                                   printable(end))});
    }
    return score;
  }

  const RewardPart part_;
  const Judge judge_;
  const PromptText prompt_text_;
  const Notify notify_;
  std::atomic<bool> has_warned_ = false;
  // The pool comes last, since its thread reads the other members.
  HttpPool pool_;
};

}  // namespace

RewardPart outside_part(const RewardConfig& settings, const RunConfig& config) {
  if (settings.type == "python") return python_part(settings, config);
  if (settings.type == "program") {
    try {
      find_program(settings.command.front());
    } catch (const InputError& error) {
      throw InputError(R"(reward.command: {}. Arguments go in a list, as in ["python3", "score.py"])", error.what());
    }
    return {.settings = settings,
            .description = fmt::format("the program {}", fmt::join(settings.command, " ")),
            .sources = sources_of_command(settings.command)};
  }
  // The rest of a URL may hold a secret.
  const std::string origin = origin_of(settings.url);
  if (origin.empty()) throw InputError("reward.url is no URL. Start it with http:// or https://");
  token_of(settings);
  if (settings.type == "http") return {.settings = settings, .description = "the server " + origin};
  return {.settings = settings,
          .description = fmt::format("the judge {} at {}", settings.model, origin),
          .row_fields = Judge(settings).row_fields()};
}

std::int64_t processes_of(const RewardPart& part) {
  return part.settings.type == "python" || part.settings.type == "program"
             ? part.settings.workers.value_or(default_processes)
             : 1;
}

std::unique_ptr<Grader> outside_grader(const RewardPart& part, const RunConfig& config, PromptText prompt_text,
                                       Grader::Notify notify) {
  const RewardConfig& settings = part.settings;
  if (settings.type == "http" || settings.type == "judge") {
    HttpPool::Options options{.url = settings.type == "judge" ? Judge(settings).url() : settings.url,
                              .token = token_of(settings),
                              .concurrency = settings.concurrency.value_or(default_concurrency),
                              .retries = settings.retries,
                              .notify = std::move(notify)};
    if (settings.type == "judge")
      return std::make_unique<JudgeGrader>(part, std::move(prompt_text), std::move(options));
    return std::make_unique<OutsideGrader<HttpPool>>(part, std::move(prompt_text), std::move(options));
  }
  const bool python = settings.type == "python";
  ProcessPool::Options options = python ? python_options(settings, config, part.sources)
                                        : ProcessPool::Options{.command = settings.command, .unchanged = part.sources};
  options.processes = processes_of(part);
  // A plain function would only queue them, while their deadlines run.
  if (!python || part.awaited)
    options.calls_per_process = settings.concurrency.value_or(python ? default_concurrency : 1);
  options.retries = settings.retries;
  options.retries_errors = true;
  options.frozen_seconds = config.cluster.timeout_seconds;
  options.notify = std::move(notify);
  return std::make_unique<OutsideGrader<ProcessPool>>(part, std::move(prompt_text), std::move(options));
}

}  // namespace troupe
