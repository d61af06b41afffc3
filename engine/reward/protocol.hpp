#pragma once

#include <string>

#include <troupe/engine/reward/grader.hpp>
#include <troupe/io/formats/json.hpp>

/// These functions write requests to a reward outside this process, and read its answers. docs/rewards.md describes
/// both.
namespace troupe {

/// Returns the request for sample `first`, or for the whole group if the part is batched.
std::string request_text(const RewardPart& part, const Group& group, std::size_t first, const PromptText& text_of);

/// Reads a number, a flag, null, or an object with such a `score`, whose other numbers and flags become details.
/// Throws InputError.
Score score_from(const Json& answer);

}  // namespace troupe
