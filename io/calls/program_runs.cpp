#include <troupe/io/calls/program_runs.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/subprocess.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

ProgramRuns::ProgramRuns(Options options)
    : options_(std::move(options)), thread_([this](const std::stop_token& stop) { work(stop); }) {}

void ProgramRuns::start(Call call, Variables variables, std::stop_token abandon) {
  const std::scoped_lock lock(mutex_);
  submitted_.push_back({std::move(call), std::move(variables), std::move(abandon)});
}

void ProgramRuns::work(const std::stop_token& stop) {
  constexpr int tick_milliseconds = 10;
  for (std::list<Run> runs; !stop.stop_requested();) {
    std::unique_lock lock(mutex_);
    runs.splice(runs.end(), submitted_);
    lock.unlock();
    std::vector<pollfd> descriptors;
    for (auto run = runs.begin(); run != runs.end();) {
      const bool is_abandoned = run->abandon.stop_requested();
      std::optional<CallResult> result = is_abandoned ? std::nullopt : advance(*run);
      if (result) run->call.done(std::move(*result));
      if (result || is_abandoned) {
        run = runs.erase(run);
      } else {
        run++->process->watch(descriptors);
      }
    }
    ::poll(descriptors.data(), descriptors.size(), tick_milliseconds);
  }
}

std::optional<CallResult> ProgramRuns::advance(Run& run) try {
  const double now = clock_.seconds();
  if (!run.process) {
    run.process = std::make_unique<ProcessTree>(options_.command, run.variables);
    run.process->send(run.call.request() + '\n');
    run.moved_at = now;
  }
  run.process->flush();
  if (!run.process->has_unsent()) run.process->close_input();
  const std::optional<int> status = run.process->status();
  read(run);
  if (!status) {
    // Looking costs three system calls, so it is done once a second.
    if (now - run.moved_at > 1 && !run.process->is_stopped()) run.moved_at = now;
    if (now - run.moved_at <= options_.frozen_seconds + 1) return std::nullopt;
    return CallResult{CallResult::Kind::lost, {}, "its process was frozen"};
  }
  // The end of its output completes a last line that has no line break.
  read(run);
  const std::optional<Json> answer = parse_answer(run.last_line);
  if (!answer) log(run, run.last_line);
  if (*status == 0) return CallResult{CallResult::Kind::answered, answer.value_or(Json())};
  return CallResult{*status < 0 ? CallResult::Kind::lost : CallResult::Kind::failed,
                    {},
                    run.output.explain("its process " + describe_status(*status))};
} catch (const Error& error) {
  return CallResult{CallResult::Kind::failed, {}, error.what()};
}

void ProgramRuns::read(Run& run) {
  for (const std::string& line : run.process->read_errors()) log(run, run.output.add(line));
  for (std::string& line : run.process->read_output()) {
    // Only the last line may be the answer.
    if (!run.output.add(line).empty()) log(run, std::exchange(run.last_line, std::move(line)));
  }
}

void ProgramRuns::log(const Run& run, std::string_view line) {
  if (line.empty()) return;
  if (auto text = ration_.pass(LastOutput().add(line), clock_.seconds()))
    options_.notify({"output", 0, run.process->pid(), std::move(*text)});
}

}  // namespace troupe
