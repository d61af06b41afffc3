// The groups a second that process 0's real actors handle: coordinator, reward and monitor. The 1,024 samplers and the
// trainers are stand-ins that answer at once, and each group is encoded and decoded on both of its ways.

#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <troupe/actors/actor_system.hpp>
#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/checkpoint/run_folder.hpp>

using namespace troupe;

namespace {

constexpr std::int64_t samplers = 1024, trainers = 8, prompts_per_step = 2048, first_step = 5, last_step = 45;
constexpr std::size_t tokens = 256;

template <class Message>
Message across_a_wire(const Message& message) {
  return wire::decode<Message>(wire::encode(message));
}

caf::behavior sampler(caf::event_based_actor* self, const RoleContext& context, std::int64_t rank) {
  self->send(caf::actor_cast<caf::actor>(context.coordinator), Joined{"rollout", rank});
  self->send(caf::actor_cast<caf::actor>(context.coordinator), Ready{"rollout", rank});
  return {[](Published) {},
          [coordinator = context.coordinator](const Task& task) {
            Group group{task};
            for (std::int64_t i = 0; i < task.samples; ++i) {
              group.samples.push_back({std::vector<std::int32_t>(tokens), std::vector<float>(tokens),
                                       std::vector(tokens, task.min_version), std::vector<std::uint8_t>(tokens, 1),
                                       std::string(4 * tokens + i, 'a')});
            }
            caf::anon_send(coordinator, across_a_wire(group));
          }};
}

caf::behavior trainer(caf::event_based_actor* self, const RoleContext& context, std::int64_t rank,
                      const caf::actor& clock) {
  self->send(caf::actor_cast<caf::actor>(context.coordinator), Joined{"trainer", rank});
  return {[](Load) {},
          [=, coordinator = context.coordinator](const Batch& sent) {
            if (const Batch batch = across_a_wire(sent); batch.last && rank == 0) {
              caf::anon_send(coordinator, StepReport{.step = batch.step, .published = true});
              caf::anon_send(clock, batch.step);
            }
          }};
}

void measure(const fs::path& folder) {
  RunConfig config = read_run_file(TROUPE_SOURCE_DIR "/examples/offline.json");
  config.run.dir = folder;
  config.rollout.workers = samplers;
  config.trainer.ranks = trainers;
  config.trainer.prompts_per_step = prompts_per_step;
  config.trainer.steps = 2 * last_step;
  config.trainer.micro_batch_tokens = 4096;
  config.checkpoint.every_steps = 0;
  const auto plan = std::make_shared<Plan>(
      make_plan(config, {[](const Completion& completion) { return static_cast<double>(completion.text.size()); }}));
  const File lock = claim_run_folder(plan->config, plan->resume);
  ActorSystem actors;
  const caf::scoped_actor self(actors.system());
  const auto coordinator =
      spawn_coordinator(actors.system(), std::make_shared<Process>(plan, std::make_shared<ucx::Context>()),
                        {plan, plan->initial_tensors}, self);
  self->receive([&](const std::vector<caf::actor>& handles) {
    const RoleContext context = RoleContext::from(nullptr, handles);
    for (std::int64_t rank = 0; rank < trainers; ++rank)
      actors.system().spawn(trainer, context, rank, caf::actor(self));
    for (std::int64_t rank = 0; rank < samplers; ++rank) actors.system().spawn(sampler, context, rank);
  });
  double started = 0;
  for (std::int64_t step = 0; step < last_step;) {
    self->receive([&](std::int64_t finished) { step = finished; },
                  [](const Outcome& outcome) { throw Error("{}", outcome.failure.reason); });
    if (step == first_step) started = steady_seconds();
  }
  fmt::print("{:.0f} groups a second, of {} samples with {} tokens each\n",
             (last_step - first_step) * prompts_per_step / (steady_seconds() - started), config.algorithm.group_size,
             tokens);
  std::fflush(stdout);
  fs::remove_all(folder);
  // The stand-ins would go on.
  std::_Exit(0);
}

}  // namespace

int main() try {
  measure(fs::temp_directory_path() / fmt::format("troupe-bench-{}", ::getpid()));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
