// The input is a run file and up to three values of --set.

#include "support/target.hpp"
#include <troupe/engine/config/run_file.hpp>

namespace troupe::fuzz {

std::vector<std::string> seeds() {
  const std::string offline = source_text("examples/offline.json");
  return {source_text("examples/cluster.json"),
          source_text("examples/quickstart.json"),
          to_text(to_run_file(read_run_file(put_file("run.json", offline)))),
          R"({"model": {"path": "m"}, /* a */ "data": {"train": ["t*", "hub:o/n"]}} // b)",
          join({offline, "model.path=org/name", R"(rollout={"stop": ["a"], "top_p": 0.5})", "kernels.use_tma=auto"}),
          join({R"({"model.path": "m", "data": {"train": "t"}})", "reward.type=regex", "reward.pattern=42"})};
}

void run(std::string_view input) {
  const auto parts = split<4>(input);
  std::vector<std::string> overrides(parts.begin() + 1, parts.end());
  std::erase(overrides, "");
  const RunConfig config = completed(read_run_file(put_file("run.json", parts[0]), overrides));
  const Json stored = to_run_file(config);
  require(to_run_file(from_run_file(stored)) == stored, "stored settings read back the same");
}

}  // namespace troupe::fuzz
