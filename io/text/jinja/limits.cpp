#include <troupe/io/text/jinja/limits.hpp>

namespace troupe::jinja {
namespace {

thread_local std::size_t steps_left = max_steps;

}  // namespace

void reset_budget() { steps_left = max_steps; }

void spend(std::size_t steps) {
  if (steps > steps_left) throw Fault("rendering takes over {} steps", max_steps);
  steps_left -= steps;
}

void check_size(std::size_t bytes) {
  if (bytes > max_size) throw Fault("a value or the output grows over {} MiB", max_size >> 20);
}

}  // namespace troupe::jinja
