// The rewards that run outside this process: a Python function, a program and a server.

#include <fmt/ranges.h>

#include <troupe/engine/config/run_config.hpp>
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

Verdict verdict_of(const CallResult& result, std::size_t first, std::size_t count, bool lists_scores) {
  if (result.kind == CallResult::Kind::timed_out) return {first, std::vector(count, Score{.timed_out = true})};
  if (result.kind != CallResult::Kind::answered)
    return {.problem = result.problem.empty() ? "it failed" : result.problem};
  try {
    if (!lists_scores) return {first, {score_from(result.answer)}};
    Verdict verdict{first};
    for (const Json& score : result.answer.at("scores")) verdict.scores.push_back(score_from(score));
    ensure(verdict.scores.size() == count, "each completion has a score");
    return verdict;
  } catch (const std::exception& error) {
    return {.problem = error.what()};
  }
}

template <class Pool>
class OutsideJudge final : public Judge {
 public:
  OutsideJudge(RewardPart part, PromptText prompt_text, Pool::Options options)
      : part_(std::move(part)), prompt_text_(std::move(prompt_text)), pool_(std::move(options)) {}

  void score(const std::shared_ptr<const Group>& group, const Done& done) override {
    const std::size_t count = part_.batched ? group->samples.size() : 1;
    const bool lists_scores = part_.settings.type == "python";
    for (std::size_t first = 0; first < group->samples.size(); first += count) {
      pool_.call({[this, group, first] { return request_text(part_, *group, first, prompt_text_); },
                  part_.settings.timeout_seconds,
                  [=](const CallResult& result) { done(verdict_of(result, first, count, lists_scores)); }});
    }
  }

 private:
  const RewardPart part_;
  const PromptText prompt_text_;
  // Last, since its thread reads the others.
  Pool pool_;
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
  return {.settings = settings, .description = "the server " + origin};
}

std::int64_t processes_of(const RewardPart& part) {
  return part.function || part.settings.type == "http" ? 1 : part.settings.workers.value_or(default_processes);
}

std::unique_ptr<Judge> outside_judge(const RewardPart& part, const RunConfig& config, PromptText prompt_text,
                                     Judge::Notify notify) {
  const RewardConfig& settings = part.settings;
  if (settings.type == "http") {
    return std::make_unique<OutsideJudge<HttpPool>>(
        part, std::move(prompt_text),
        HttpPool::Options{.url = settings.url,
                          .token = token_of(settings),
                          .concurrency = settings.concurrency.value_or(default_concurrency),
                          .retries = settings.retries,
                          .notify = std::move(notify)});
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
  return std::make_unique<OutsideJudge<ProcessPool>>(part, std::move(prompt_text), std::move(options));
}

}  // namespace troupe
