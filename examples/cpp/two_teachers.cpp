// Two teachers, chosen by a row's data source. A run file's `teacher.parts` makes such stages too.
// Usage: example_two_teachers RUN.json MATH_TEACHER CODE_TEACHER [KEY=VALUE...]

#include <exception>
#include <iostream>

#include <nlohmann/json.hpp>

#include <troupe/actors/topology.hpp>

namespace {

/// The trainer takes each token's advantage from these log-probs.
void teach(troupe::Group& group, const troupe::Worker& worker) {
  std::vector<std::vector<float>> logprobs = worker.model->logprobs(group);
  for (std::size_t i = 0; i < logprobs.size(); ++i) group.samples[i].teacher_logprobs = std::move(logprobs[i]);
}

/// A role that only listens. It ends the run once the student is close enough to its teachers.
void stop_when_close(const troupe::RunEvent& line, const troupe::Control& control, const troupe::Worker& /*worker*/) {
  if (line.name == "validation" && nlohmann::json::parse(line.json).value("teacher_kl", 1.0) < 0.01) control.stop();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("give a run file and two teachers");
  troupe::RunConfig config = troupe::read_run_file(argv[1], {argv + 4, argv + argc});
  config.algorithm.name = "distill";

  troupe::Topology job(config);
  job.add({.name = "math_teacher", .stage = teach, .count = 2, .model = argv[2], .data_sources = {"math*"}});
  job.add({.name = "code_teacher", .stage = teach, .model = argv[3], .data_sources = {"code"}});
  job.add({.name = "early_stop", .listener = stop_when_close});
  const troupe::RunResult result = job.show_progress().stop_on_signals().run();
  std::cout << "reached step " << result.step << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
