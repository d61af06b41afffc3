#pragma once

#include <string_view>
#include <vector>

#include <troupe/engine/sources/prompts.hpp>

namespace troupe {

/// Generated prompts and the program that checks their answers. No held-out prompt is among the training prompts.
struct TaskData {
  std::vector<Row> train, held_out;
  Reward reward;
};

/// `name` is a choice of data.task.
TaskData make_task(std::string_view name, std::int64_t seed);

}  // namespace troupe
