#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <troupe/actors/control.hpp>
#include <troupe/actors/processes.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/reward/reward_function.hpp>
#include <troupe/engine/tools/tool.hpp>

namespace troupe {

struct JobOptions;

struct RunResult {
  /// This is the step that the newest checkpoint holds.
  std::int64_t step = 0;
  /// This is the path of the trained model. It is empty if a signal, run.max_minutes or Control::stop ended the run
  /// early.
  std::filesystem::path final_model;
  /// This is the signal that ended the run, or 0.
  int signal = 0;
};

/// Builds a job from its roles, and runs it.
class Topology {
 public:
  explicit Topology(RunConfig config);

  /// These set trainer.ranks, rollout.workers and cluster.colocate.
  Topology& trainers(int count);
  Topology& rollout_workers(int count);
  Topology& colocate(bool take_turns = true);
  /// Gives each worker a process, here or on cluster.hosts, unless its role is placed in this one or `processes` does
  /// not know it. Without this call all workers are threads of this process.
  Topology& processes(const Processes& processes);

  /// Adds a source, which takes the place of the data's order; a stage, which follows the reward, any teacher and the
  /// stages that were added before it; or a listener.
  Topology& add(Role role);
  /// Says where a role of the run file goes: "trainer", "rollout", a teacher or a reward model.
  Topology& place(std::string role, Location location);

  /// Replaces the config's reward. It is called from one thread at a time, unless reward.workers is set.
  Topology& reward(RewardFunction function);
  /// Offers the model a tool, beside the config's. `schema` is JSON in OpenAI's form. Up to tools.workers threads call
  /// it at once.
  Topology& tool(std::string schema, ToolFunction function);
  Topology& tool(std::string schema, ToolFactory factory);
  /// Replaces algorithm.advantage.
  Topology& advantage(AdvantageFunction function);
  /// Replaces algorithm.loss. With processes(), give the loss to the Processes object instead.
  Topology& loss(LossFunction function);
  /// Adds a listener. A job may have several.
  Topology& listen(Listener listener);

  /// Resumes even if the run folder's settings differ.
  Topology& allow_changes(bool allow = true);
  /// Shows the plan and the progress on stderr.
  Topology& show_progress(bool show = true);
  /// Makes run() save and return on SIGINT, SIGTERM, SIGUSR1 or SIGHUP. Another signal, a second later, ends the
  /// process. SIGPIPE is ignored from then on.
  Topology& stop_on_signals(bool stop = true);

  /// Trains, or resumes what the run folder holds. Throws InputError for bad input, which leaves the folder as it was,
  /// unless a row of large data is refused in its turn; and Error for any other failure.
  RunResult run() const;
  /// Checks the job without running it, and returns what `troupe check` prints. Throws as run() does for bad input.
  std::string check() const;

 private:
  /// Returns the config with the job's roles in it, and all else that a job needs.
  std::pair<RunConfig, JobOptions> prepare() const;

  RunConfig config_;
  RewardFunction reward_;
  std::vector<OwnTool> tools_;
  OwnParts own_;
  std::vector<Listener> listeners_;
  std::vector<Role> roles_;
  std::vector<Composition::Placed> placed_;
  std::optional<Processes> processes_;
  bool allow_changes_ = false, show_progress_ = false, stop_on_signals_ = false;
};

}  // namespace troupe
