// The command's `train` and `launch`, with a source, a stage and a listener beside the run file's roles.
// With `hang`, it is launched with a further listener, whose first thread never returns.
// Usage: test_all_roles train|launch|hang RUN.json [--set KEY=VALUE]...

#include <atomic>
#include <exception>
#include <iostream>
#include <thread>

#include <troupe/actors/topology.hpp>

namespace {

/// Each pick depends on all results before it.
class Chain : public troupe::Source {
 public:
  explicit Chain(const troupe::Worker& worker) : rows_(worker.rows) {}

  troupe::Pick next(std::int64_t index) override { return {.row = (row_ + index) % rows_}; }
  void observe(const troupe::TaskResult& result) override {
    row_ = (31 * row_ + result.row + (result.rewards.front() > result.rewards.back() ? 1 : 0)) % rows_;
  }
  std::string save() const override { return std::to_string(row_); }
  void restore(std::string_view saved) override { row_ = std::stoll(std::string(saved)); }

 private:
  std::int64_t rows_, row_ = 0;
};

void shape(troupe::Group& group, const troupe::Worker& /*worker*/) {
  for (troupe::Trajectory& sample : group.samples) sample.token_advantages.assign(sample.tokens.size(), 0.1F);
  if (!group.task.held_out && group.task.row % 7 == 0) group.dropped = "seventh";
}

void sleep_once(const troupe::RunEvent& /*line*/, const troupe::Control& /*control*/,
                const troupe::Worker& /*worker*/) {
  static std::atomic<bool> has_slept = false;
  if (!has_slept.exchange(true)) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<troupe::Role> roles{
      {.name = "chain", .source = [](const troupe::Worker& worker) { return std::make_unique<Chain>(worker); }},
      {.name = "shaper", .stage = shape, .count = 2},
      {.name = "watcher", .listener = [](const troupe::RunEvent&, const troupe::Control&, const troupe::Worker&) {}}};
  const troupe::Processes processes(argc, argv, roles);
  std::vector<std::string> settings(argv + 3, argv + argc);
  std::erase(settings, "--set");
  const troupe::RunConfig config = troupe::read_run_file(argv[2], settings);
  troupe::Topology job(config);
  if (std::string_view(argv[1]) != "train") {
    job.processes(processes);
    if (!config.cluster.hosts.empty()) roles[1].location.hosts = {config.cluster.hosts.back()};
  }
  for (const troupe::Role& role : roles) job.add(role);
  if (std::string_view(argv[1]) == "hang") job.add({.name = "sleeper", .listener = sleep_once, .deadline_seconds = 1});
  const int signal = job.show_progress().stop_on_signals().run().signal;
  return signal == 0 ? 0 : 128 + signal;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
