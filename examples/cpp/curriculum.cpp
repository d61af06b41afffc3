// A source that picks prompts by their past rewards: the more a row's rewards have differed, the likelier it comes
// again. Usage: example_curriculum examples/offline.json [KEY=VALUE...]

#include <algorithm>
#include <exception>
#include <iostream>
#include <random>

#include <nlohmann/json.hpp>

#include <troupe/actors/topology.hpp>

namespace {

class Curriculum : public troupe::Source {
 public:
  explicit Curriculum(const troupe::Worker& worker) : seed_(worker.seed), weights_(worker.rows, 1.0) {}

  troupe::Pick next(std::int64_t index) override {
    // The index seeds each draw, so the weights are all the state that there is.
    std::seed_seq seeds{seed_, index};
    std::mt19937_64 random(seeds);
    return {.row = std::discrete_distribution<std::int64_t>(weights_.begin(), weights_.end())(random)};
  }

  void observe(const troupe::TaskResult& result) override {
    // A row that the model always gets right, or always wrong, teaches nothing for now.
    const bool has_taught = std::ranges::adjacent_find(result.rewards, std::not_equal_to()) != result.rewards.end();
    weights_[result.row] = has_taught ? 2 : 0.1;
  }

  std::string save() const override { return nlohmann::json(weights_).dump(); }
  void restore(std::string_view saved) override { nlohmann::json::parse(saved).get_to(weights_); }

 private:
  std::int64_t seed_;
  std::vector<double> weights_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("give a run file");
  troupe::Topology job(troupe::read_run_file(argv[1], {argv + 2, argv + argc}));
  job.add({.name = "curriculum",
           .source = [](const troupe::Worker& worker) { return std::make_unique<Curriculum>(worker); }});
  std::cout << job.show_progress().stop_on_signals().run().final_model.string() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
