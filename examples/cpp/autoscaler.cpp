// A CAF actor of your own, which hears the job's events and adds a rollout worker once the first has been busy enough.
// Usage: example_autoscaler examples/offline.json [KEY=VALUE...]

#include <exception>
#include <iostream>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/event_based_actor.hpp>
#include <caf/send.hpp>
#include <nlohmann/json.hpp>

#include <troupe/actors/topology.hpp>

// These messages stay in this process.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::RunEvent)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::Control)

namespace {

caf::behavior autoscaler(caf::event_based_actor* self, double enough_seconds) {
  const auto busy_seconds = std::make_shared<double>();
  return [=](const troupe::RunEvent& event, const troupe::Control& control) {
    if (event.name != "step") return;
    *busy_seconds += nlohmann::json::parse(event.json)["rollout_busy_seconds"].get<double>();
    if (*busy_seconds < enough_seconds) return;
    std::cout << "adding a rollout worker after step " << event.step << '\n';
    control.add_rollout_worker();
    self->quit();
  };
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("give a run file");
  caf::actor_system_config settings;
  settings.set("scheduler.policy", caf::atom("sharing"));  // which idles at no cost
  caf::actor_system system(settings);
  const caf::actor actor = system.spawn(autoscaler, /*enough_seconds=*/0.02);

  troupe::Topology job(troupe::read_run_file(argv[1], {argv + 2, argv + argc}));
  job.listen([actor](const troupe::RunEvent& event, const troupe::Control& control) {
    caf::anon_send(actor, event, control);
  });
  job.show_progress().run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
