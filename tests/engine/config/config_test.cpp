#include <cstdlib>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/peer_names.hpp>
#include <troupe/engine/config/reference.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/error.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

RunConfig read(const test::TempDir& dir, const std::vector<std::string>& overrides = {}) {
  write_file(dir / "job.json",
             R"({"model": {"path": "org/name"}, "data": {"train": "d/train.jsonl"}, "reward": {"type": "exact"}})");
  return completed(read_run_file(dir / "job.json", overrides));
}

}  // namespace

TEST_CASE("a run file gets its defaults, and its paths start at its folder") {
  const test::TempDir dir;
  const RunConfig config = read(dir);
  CHECK(config.model.path == "org/name");
  CHECK(config.data.train.at(0) == dir / "d/train.jsonl");
  CHECK(config.run.dir == dir / "runs/job");
  CHECK(config.trainer.steps == 100);
  CHECK(config.sync.max_staleness == 2);
  fs::create_directories(dir / "org/name");
  CHECK(read(dir).model.path == dir / "org/name");
}

TEST_CASE("an override takes JSON or else a string, and its paths start at the current folder") {
  const test::TempDir dir;
  const RunConfig config = read(dir, {"sync.every_steps=3", "run.dir=7", "rollout.stop=[\"a=b\"]", "trainer.epochs=1e1",
                                      R"(reward={"type": "regex", "pattern": "x"})", "reward.pattern=[1]"});
  CHECK(config.sync.max_staleness == 4);
  CHECK(config.run.dir == fs::current_path() / "7");
  CHECK(config.rollout.stop == std::vector<std::string>{"a=b"});
  CHECK(config.reward.pattern == "[1]");
  CHECK(config.trainer.epochs == 10);
  CHECK_FALSE(config.trainer.steps);
}

TEST_CASE("each name of verl or TRL leads to a key that exists") {
  RunConfig config;
  const std::vector<Key> keys = keys_of(config);
  for (const auto& [key, verl, trl] : peer_names()) {
    CHECK(std::ranges::count(keys, key, &Key::name) == 1);
    for (const std::string_view name : {verl, trl}) {
      CAPTURE(name);
      if (!name.empty()) CHECK(counterpart_of(name) == key);
    }
  }
}

TEST_CASE("a wrong setting is refused with its mend") {
  using Case = std::pair<std::vector<std::string>, std::string>;
  const auto [overrides, mend] = GENERATE(
      Case{{"trainer.learning_rat=1"}, "nearest is \"trainer.learning_rate\""},
      Case{{"rollout.n=4"}, "here is \"algorithm.group_size\""},
      Case{{"trainer.num_train_epochs=4"}, "here is \"trainer.epochs\""},
      Case{{R"(actor_rollout_ref={"actor": {"optim": {"lr": 1}}})"}, "here is \"trainer.learning_rate\""},
      Case{{"actor_rollout_ref.actor.ppo_epochs=2"}, "each sample once"},
      Case{{"critic.ppo_epochs=2"}, "here is \"critic.epochs\""}, Case{{"trainer.logger=wandb"}, "docs/watching.md"},
      Case{{"algorithm.beta=1"}, "here is \"algorithm.kl_coef\""},
      Case{{"trainer.tensor_model_parallel_size=2"}, "here is \"trainer.tensor_parallel\""},
      Case{{"actor_rollout_ref.ref.megatron.context_parallel_size=2"}, "troupe import translates"},
      Case{{"repetition_penalty=2"}, "troupe import translates"}, Case{{"rollout.top_k=-1"}, "0 keeps all"},
      Case{{"trainer.warmup_steps=0.1"}, "warmup_ratio"},
      Case{{"trainer.group_size=4"}, "nearest is \"algorithm.group_size\""},
      Case{{"trainer.lr=1"}, "here is \"trainer.learning_rate\""},
      Case{{"trainer.wd=1"}, "nearest is \"trainer.weight_decay\""}, Case{{"trainer=4"}, "must be an object"},
      Case{{"trainer.steps=1.5"}, "a whole number"}, Case{{"trainer.steps=1e30"}, "a whole number"},
      Case{{"rollout.temperature=0"}, "from 0.01"}, Case{{"rollout.top_p=0"}, "above 0"},
      Case{{"data.shuffle=yes"}, "true or false"}, Case{{"trainer.optimizer=adam"}, R"("adamw" or "sgd")"},
      Case{{"rollout.stop=[\"\"]"}, "none empty"}, Case{{"run.seed"}, "key.path=value"},
      Case{{"sync.every_steps=3", "sync.max_staleness=1"}, "at least 2"},
      Case{{"trainer.steps=1", "trainer.epochs=1"}, "the other to null"},
      Case{{"model.path=null"}, "model.path is missing"}, Case{{"data.task=pick_word"}, "its own prompts"},
      Case{{"reward.type=null", "reward.weight=2"}, "need a reward.type"},
      Case{{"reward.type=regex"}, "needs reward.pattern"});
  const test::TempDir dir;
  CHECK_THROWS_AS(read(dir, overrides), InputError);
  CHECK_THROWS_WITH(read(dir, overrides), ContainsSubstring(mend));
}

TEST_CASE("the filled run file reads back the same, and only changes to the learning break a resume") {
  const test::TempDir dir;
  const RunConfig config = read(dir, {"trainer.learning_rate=0.1234567890123"});
  write_json(dir / "config.json", to_run_file(config));
  CHECK(to_run_file(completed(read_run_file(dir / "config.json"))) == to_run_file(config));
  CHECK(breaking_changes(read(dir), read(dir, {"trainer.steps=7", "rollout.workers=2", "run.log_groups_per_step=0"}))
            .empty());
  CHECK(breaking_changes(read(dir), read(dir, {"run.seed=5"})) == std::vector<std::string>{"run.seed: 0 -> 5"});
}

TEST_CASE("a path that the system cannot take is no crash, and is never cut short") {
  const test::TempDir dir;
  const std::string long_name(300, 'a');
  CHECK(read(dir, {"model.path=" + long_name}).model.path == fs::current_path() / long_name);
  for (const std::string& path : {std::string(5000, 'a'), std::string(R"("a\u0000b")")}) {
    CHECK_THROWS_AS(read(dir, {"data.train=" + path}), InputError);
    CHECK_THROWS_WITH(read(dir, {"data.train=" + path}), ContainsSubstring("up to 4096 bytes, without a NUL"));
  }
}

TEST_CASE("all faults of a run file come at once, and --set replaces a bad value") {
  const test::TempDir dir;
  write_file(dir / "job.json", R"({"trainer": {"steps": -1, "stepz": 2}, "rollout": {"top_p": 7}, "sync": 3})");
  const auto reading = [&](const std::vector<std::string>& overrides) {
    return read_run_file(dir / "job.json", overrides);
  };
  CHECK_THROWS_WITH(reading({"run.seed"}),
                    ContainsSubstring("trainer.steps is -1") && ContainsSubstring("trainer.stepz") &&
                        ContainsSubstring("rollout.top_p is 7") && ContainsSubstring("must be an object") &&
                        ContainsSubstring("key.path=value"));
  CHECK_THROWS_WITH(reading({"trainer.steps=5"}),
                    !ContainsSubstring("trainer.steps is") && ContainsSubstring("top_p is 7"));
  write_file(dir / "job.json", R"({"trainer": {"steps": -1}, "rollout": {"top_p": 7}})");
  const RunConfig mended = reading({"trainer.steps=5", R"(rollout={"top_p": 0.5})"});
  CHECK((mended.trainer.steps == 5 && mended.rollout.top_p == 0.5));
}

TEST_CASE("a key that is there twice is refused") {
  const test::TempDir dir;
  write_file(dir / "job.json", R"({"trainer": {"steps": 1}, "run": {"seed": 1}, "trainer": {"optimizer": "sgd"}})");
  CHECK_THROWS_WITH(read_run_file(dir / "job.json"), ContainsSubstring("\"trainer\" is there twice"));
}

TEST_CASE("every example run file is valid") {
  for (const auto& entry : fs::directory_iterator(test::source_file("examples"))) {
    const fs::path file = entry.is_directory() ? entry.path() / "run.json" : entry.path();
    if (file.extension() == ".json" && fs::exists(file)) CHECK_NOTHROW(completed(read_run_file(file)));
  }
}

TEST_CASE("the reference page and the schema match the declared keys") {
  const fs::path page = test::source_file("docs/run-file.md"), schema = test::source_file("docs/run-file.schema.json");
  const std::string text = read_file(page), expected = text.substr(0, text.find("| key | default")) + key_table();
  if (std::getenv("TROUPE_UPDATE_DOCS") != nullptr) {
    write_file(page, expected);
    write_file(schema, run_file_schema());
  }
  INFO("TROUPE_UPDATE_DOCS=1 scripts/test writes both again");
  CHECK(read_file(page) == expected);
  CHECK(read_file(schema) == run_file_schema());
}
