#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/report/advice.hpp>

namespace troupe {
namespace {

// A role that is busy for more of the time than this has none to spare.
constexpr double full = 0.75;
// An overhead above this fraction is worth a change.
constexpr double notable = 0.2;

std::string percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

}  // namespace

std::string advice_for(const History& run) {
  if (!(run.total("step_seconds") > 0)) return "No step has finished yet.";
  if (run.curve("trainer_busy_seconds").empty()) return "The logs do not say how busy the roles were.";
  if (const double failed = run.total("tools/errors") / run.total("tools/calls"); failed > 0.5) {
    return fmt::format("{} of the tools' calls failed, so mend those first: rollouts.jsonl has each error.",
                       percent(failed));
  }
  if (const double late = run.total("timed_out_samples") / run.total("samples"); late > 0.5) {
    return fmt::format(
        "The reward timed out on {} of the samples, so mend that first, or raise reward.timeout_seconds.",
        percent(late));
  }
  if (const double failed = (run.total("agent/errors") + run.total("agent/timeouts")) /
                            std::max<double>(1, static_cast<double>(run.curve("agent/errors").size()));
      failed > 0.5) {
    return fmt::format("The agent failed in {} of the episodes, so mend that first: events.jsonl has the causes.",
                       percent(failed));
  }
  const RunConfig& config = run.config;
  const double trainer = run.share("trainer_busy_seconds"), rollout = run.share("rollout_busy_seconds");
  const double reward = run.share("reward_busy_seconds");
  const std::string waited = fmt::format("The trainer waited {} of the time", percent(1 - trainer));
  const bool shares_cores = config.model.device == "cpu" && !run.several_hosts;
  const char* where = shares_cores ? " The roles share this host's cores, so give the new ones hosts of their own "
                                     "(cluster.hosts), or use a GPU."
                                   : "";

  if (const double share = run.share("checkpoint_busy_seconds"); share > 0.5 && trainer < full && rollout < full) {
    return waited +
           fmt::format(", and checkpoints were being written for {}: raise checkpoint.every_steps.", percent(share));
  }
  for (const std::string& role : run.other_roles()) {
    if (const double share = run.share(role + "_busy_seconds"); share >= full && trainer < full) {
      return fmt::format("{}, and {} was busy for {}: give it more workers.{}", waited, role, percent(share), where);
    }
  }
  if (is_supervised_learning(config)) {
    return trainer >= full
               ? fmt::format("The trainer was busy {} of the time. To go faster, add trainers (trainer.ranks).{}",
                             percent(trainer), where)
               : waited + ", as for short steps or for rows to be tokenized. Raise trainer.prompts_per_step.";
  }
  // Calls are pending for most of a run whose latency is hidden, too.
  if (trainer < full && rollout < full && reward > rollout && reward > notable) {
    return waited + fmt::format(
                        ", and rewards were pending for {}. Run more at once (reward.workers, "
                        "reward.concurrency), or raise sync.max_staleness to hide their latency.",
                        percent(reward));
  }
  if (const double away = run.share("gateway_busy_seconds");
      trainer < full && rollout < full && away > rollout && away > notable) {
    return waited + fmt::format(
                        ", and episodes were in {} for {}. Run more at once ({}), or raise sync.max_staleness to hide "
                        "their latency.",
                        has_agent(config) ? "the agent" : "the tools", percent(away),
                        has_agent(config) ? "agent.workers, agent.concurrency" : "tools.workers, tools.concurrency");
  }
  if (config.cluster.colocate) {
    return fmt::format(
        "The roles take turns: sampling had {} of the time, and training {}. With devices to spare, turn "
        "cluster.colocate off, so that they overlap.",
        percent(rollout), percent(trainer));
  }
  if (const double share = run.share("reduce_seconds"); share > notable) {
    return fmt::format(
        "Summing gradients took {} of the time: raise trainer.prompts_per_step, or use a faster "
        "cluster.interface.",
        percent(share));
  }
  if (const double share = run.share("sync_seconds"); share > notable) {
    return fmt::format("Copying weights for the samplers took {} of the time: raise sync.every_steps.", percent(share));
  }
  if (trainer >= full && rollout >= full) {
    return fmt::format(
        "The roles are in balance: the trainer was busy {} of the time, and the samplers {}. To go "
        "faster, add to both trainer.ranks and rollout.workers.{}",
        percent(trainer), percent(rollout), where);
  }
  if (trainer >= full) {
    return fmt::format(
        "Training sets the pace, and the samplers waited {} of the time: add trainers (trainer.ranks).{}",
        percent(1 - rollout), where);
  }
  const auto passes = static_cast<double>(run.curve("validation").size());
  const char* validation = passes > 2 && passes > notable * static_cast<double>(run.curve("step").size())
                               ? " They also sample the held-out prompts: raise validation.every_steps."
                               : "";
  if (rollout >= full) return fmt::format("{}: add rollout workers (rollout.workers).{}{}", waited, where, validation);
  if (config.sync.max_staleness < config.sync.every_steps) {
    return waited + (shares_cores ? ", since it takes turns with the samplers. Each has all cores meanwhile, so little "
                                    "is lost. With more hosts or GPUs, raise sync.max_staleness to let them overlap."
                                  : ", since it takes turns with the samplers: raise sync.max_staleness to let them "
                                    "overlap.");
  }
  return waited + fmt::format(
                      ", and the samplers {}, so they wait for each other, as with short steps or a few long samples. "
                      "Raise sync.max_staleness or trainer.prompts_per_step.",
                      percent(1 - rollout));
}

}  // namespace troupe
