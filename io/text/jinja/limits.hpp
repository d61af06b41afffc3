#pragma once

#include <cstddef>
#include <utility>

#include <troupe/io/error.hpp>
#include <troupe/io/limits.hpp>

namespace troupe::jinja {

/// A failure that does not know its place yet. The evaluator turns it into an InputError with the line.
class Fault : public Error {
 public:
  using Error::Error;
};

// A template comes with a downloaded model, so it must not be able to hang or crash the process.

constexpr std::size_t max_template_bytes = 1 << 20;
/// Looking a variable up compares names, for the price of one step.
constexpr std::size_t max_name_bytes = 256;
/// This limits the bytes of a string, of a value with all that it holds, and of the output.
constexpr std::size_t max_size = (64 << 20) / budget_divisor;
/// This limits the bytes of all values of a render that are alive at once.
constexpr std::size_t max_held_bytes = 8 * max_size;
/// This limits the work of one render.
constexpr std::size_t max_steps = 50'000'000 / budget_divisor;
constexpr std::size_t bytes_per_step = 32;  ///< One step copies or searches this many bytes.
constexpr int max_value_depth = 256;        ///< Values may nest this deep.
constexpr int max_nesting = 128;            ///< Brackets and blocks may nest this deep.
constexpr int max_expression_height = 500;  ///< A chain may have this many operators.
constexpr int max_evaluation_depth = 1000;  ///< This limits the nodes in progress, over all macro calls.

/// Gives this thread a full budget of steps and memory. It is per thread so that every operation on values can charge
/// it.
void reset_budget();

/// Throws Fault when the budget is used up.
void spend(std::size_t steps);

inline void spend_on_bytes(std::size_t bytes) { spend(1 + bytes / bytes_per_step); }

/// Throws Fault above `max_size`.
void check_size(std::size_t bytes);

/// Counts some bytes against `max_held_bytes` while it lives, and throws Fault above that.
class Held {
 public:
  explicit Held(std::size_t bytes);
  Held(Held&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  ~Held();

 private:
  std::size_t bytes_;
};

/// Counts one level of recursion while it lives.
class Nested {
 public:
  Nested(int& depth, int limit) : depth_(depth) {
    if (depth_ >= limit) throw Fault("nested over {} levels deep", limit);
    ++depth_;
  }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;
  ~Nested() { --depth_; }

 private:
  int& depth_;
};

}  // namespace troupe::jinja
