#include <chrono>
#include <optional>
#include <thread>

#include <caf/actor_registry.hpp>
#include <caf/actor_system.hpp>
#include <caf/scoped_actor.hpp>

#include <troupe/actors/roles.hpp>
#include <troupe/actors/topology.hpp>
#include <troupe/engine/run/run_folder.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/kernels/cpu/allocator.hpp>

namespace troupe {
namespace {

constexpr double exit_seconds = 10;

/// An actor system whose end never hangs the caller.
class Stage {
 public:
  Stage() : parts_(std::make_unique<Parts>()) {}
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  ~Stage() {
    const double deadline = steady_seconds() + exit_seconds;
    while (system().registry().running() > 0 && steady_seconds() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    // CAF would wait for ever for a role that is stuck, in a user's reward for one. That role keeps its system.
    if (system().registry().running() > 0) std::ignore = parts_.release();
  }

  caf::actor_system& system() { return parts_->system; }

 private:
  struct Config : caf::actor_system_config {
    Config() {
      announce_messages(*this);
      // Every role has its own thread, so the pool has nothing to do, and this policy idles at no cost.
      set("scheduler.policy", caf::atom("sharing"));
      set("scheduler.max-threads", 1);
    }
  };

  struct Parts {
    Config config;
    caf::actor_system system{config};
  };

  std::unique_ptr<Parts> parts_;
};

Outcome perform(std::shared_ptr<Process> process, TensorSources tensors, bool signals) {
  Stage stage;
  const caf::scoped_actor self(stage.system());
  const CoordinatorActor coordinator = spawn_coordinator(stage.system(), std::move(process), self, std::move(tensors));
  self->monitor(coordinator);
  std::optional<Outcome> outcome;
  for (bool halted = false; !outcome;) {
    self->receive([&](const Outcome& sent) { outcome = sent; },
                  [&](const caf::down_msg& down) {
                    outcome = Outcome{.failure = {"coordinator", 0, stage.system().render(down.reason)}};
                  },
                  caf::after(std::chrono::milliseconds(50)) >> [] {});
    if (signals && StopSignals::received() != 0 && !std::exchange(halted, true)) self->send(coordinator, Halt{});
  }
  return *outcome;
}

}  // namespace

Topology::Topology(RunConfig config) : config_(std::move(config)) {}

Topology& Topology::rollout_workers(int count) {
  config_.rollout.workers = count;
  return *this;
}

Topology& Topology::reward(RewardFunction function) {
  reward_ = std::move(function);
  return *this;
}

Topology& Topology::allow_changes(bool allow) {
  allow_changes_ = allow;
  return *this;
}

Topology& Topology::show_progress(bool show) {
  show_progress_ = show;
  return *this;
}

Topology& Topology::stop_on_signals(bool stop) {
  stop_on_signals_ = stop;
  return *this;
}

RunResult Topology::run() const {
  Plan plan = make_plan(config_, {reward_, allow_changes_});
  // Moved out, so that the files close once they are read: a resume's checkpoint is removed later on.
  TensorSources tensors = std::exchange(plan.initial_tensors, {});
  auto process = std::make_shared<Process>(std::move(plan), show_progress_);
  const File lock = claim_run_folder(process->plan.config, process->plan.resume);
  use_caching_allocator();
  std::optional<StopSignals> signals;
  if (stop_on_signals_) signals.emplace();

  const Outcome outcome = perform(std::move(process), std::move(tensors), stop_on_signals_);
  release_cached_memory();
  if (const Failed& failure = outcome.failure; !failure.reason.empty()) {
    if (failure.bad_input) throw InputError("{}", failure.reason);
    throw Error("{} {} failed: {}", failure.role, failure.rank, failure.reason);
  }
  if (!outcome.complete) return {.step = outcome.step, .signal = StopSignals::received()};
  return {.step = outcome.step, .final_model = fs::path(config_.run.dir) / "final"};
}

}  // namespace troupe
