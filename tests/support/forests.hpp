#pragma once

#include <functional>
#include <vector>

#include "support/tensors.hpp"
#include <troupe/kernels/layouts.hpp>

namespace troupe::test {

inline void add_segment(std::vector<Segment>& forest, int parent, std::int64_t rows) {
  forest.push_back({parent, forest.empty() ? 0 : forest.back().end_row(), rows,
                    parent == no_parent ? 0 : forest[parent].position + forest[parent].rows});
}

inline std::vector<Segment> prompt_with(std::int64_t prompt, std::initializer_list<std::int64_t> completions) {
  std::vector<Segment> forest;
  add_segment(forest, no_parent, prompt);
  for (const std::int64_t rows : completions) add_segment(forest, 0, rows);
  return forest;
}

/// Returns up to `most` segments of the given `lengths`, at any depth, and often with the parent of the one before.
inline std::vector<Segment> random_forest(std::int64_t most, const std::vector<std::int64_t>& lengths) {
  std::vector<Segment> forest;
  for (std::int64_t left = random_int(1, most); left > 0; --left) {
    const std::int64_t last = std::ssize(forest) - 1, kind = last < 0 ? 0 : random_int(0, 2);
    const std::int64_t parent = kind == 0 ? random_int(no_parent, last) : kind == 1 ? last : forest.back().parent;
    add_segment(forest, static_cast<int>(parent), lengths[random_int(0, std::ssize(lengths) - 1)]);
  }
  return forest;
}

}  // namespace troupe::test
