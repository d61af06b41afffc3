// The input is a checkpoint's state.json and its checksums.json. Its other files have targets of their own.

#include <algorithm>

#include "support/target.hpp"
#include <troupe/engine/checkpoint/checkpoint.hpp>

namespace troupe::fuzz {

std::vector<std::string> seeds() {
  const std::string stored = "tests/fixtures/run-format-1/checkpoints/step_3/";
  return {join({source_text(stored + "state.json"), source_text(stored + checksums_name)})};
}

void run(std::string_view input) {
  const auto [state_text, seal] = split<2>(input);
  put_file(checksums_name, seal);
  const Checkpoint checkpoint{put_file("state.json", state_text).parent_path(), 3};
  if (find_damage(checkpoint.folder).empty()) require(!read_seal(checkpoint.folder).empty(), "a seal lists files");
  checkpoint.read_model_checksums();
  require(checkpoint.read_date().ok(), "the date exists");
  const CheckpointState state = checkpoint.read_state();
  require(state.position.prompts >= 0 && state.updates >= 0, "counts are not negative");
  require(
      std::ranges::is_sorted(state.older_versions) &&
          std::ranges::all_of(state.older_versions, [](std::int64_t version) { return version >= 0 && version < 3; }),
      "older versions are older");
}

}  // namespace troupe::fuzz
