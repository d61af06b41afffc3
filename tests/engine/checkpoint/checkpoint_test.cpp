#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include <troupe/engine/checkpoint/checkpoint_draft.hpp>
#include <troupe/engine/checkpoint/run_folder.hpp>
#include <troupe/engine/train/optimizer.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

struct Fixture {
  Fixture() { config.checkpoint.keep = 1; }
  /// Stores the first `count` tensors, and commits if those are all.
  Checkpoint save(std::int64_t step, std::size_t count = SIZE_MAX) const {
    CheckpointDraft draft(config, {{step, 4 * step}, step, 1.5}, model.spec, {model, {good.begin(), good.end()}});
    std::vector<std::string> prefixes = moment_prefixes(config.trainer);
    prefixes.emplace_back();
    for (const std::string& prefix : prefixes) {
      for (TensorSource tensor : good) {
        if (count-- == 0) {
          // What a kill at this moment would leave.
          CHECK(list_checkpoints(dir.path()).back().step < step);
          throw Error("no space left");
        }
        std::vector<std::byte> bytes(tensor.bytes);
        tensor.read(0, bytes);
        if (prefix.empty() && draft.needs_base()) draft.store_base(tensor, 0, bytes);
        tensor.name = prefix + tensor.name;
        draft.store(tensor, 0, bytes);
      }
    }
    draft.commit();
    return checkpoint_of(dir.path(), step);
  }

  test::TempDir dir;
  Model model = test::tiny_model();
  RunConfig config = completed(test::tiny_run(dir.path()));
  TensorSources good = random_weights(model.spec, 0);
};

}  // namespace

TEST_CASE_METHOD(Fixture, "a write that fails at any tensor leaves the last whole checkpoint, with keep 1") {
  save(9);
  for (std::size_t count = 0; count < 3 * good.size(); ++count) CHECK_THROWS_WITH(save(10, count), "no space left");
  CHECK(std::distance(fs::directory_iterator(dir / "checkpoints"), {}) == 1);
  CHECK(open_model(list_checkpoints(dir.path()).back().model_folder()).weights.size() == good.size());

  save(10);
  REQUIRE(list_checkpoints(dir.path()).size() == 1);
  CHECK(list_checkpoints(dir.path()).back().read_state().position.prompts == 40);
}

TEST_CASE_METHOD(Fixture, "a resume cuts the logs back to its checkpoint and clears what a kill left") {
  claim_run_folder(config, {});
  save(2);
  fs::create_directories(dir / "checkpoints/.step_3.troupe-partial/model");
  write_file(dir / "metrics.jsonl", "{\"step\":1}\n{\"step\":2}\n{\"step\":3}\n{\"st");
  write_file(dir / "events.jsonl", "{\"event\":\"start\"}\n{\"ev");
  const File lock = claim_run_folder(config, find_resume(config, 0, {}, false));
  CHECK(read_file(dir / "metrics.jsonl") == "{\"step\":1}\n{\"step\":2}\n");
  CHECK(read_file(dir / "events.jsonl") == "{\"event\":\"start\"}\n");
  CHECK_FALSE(fs::exists(dir / "checkpoints/.step_3.troupe-partial"));
  CHECK_THROWS_WITH(find_resume(config, 0, {}, false), ContainsSubstring("another run is using"));
}

TEST_CASE_METHOD(Fixture, "any changed bit, and any file that is cut or missing, is named and the one before used") {
  config.checkpoint.keep = 2;
  save(1);
  const fs::path folder = save(2).folder;
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files.push_back(entry);
  }
  REQUIRE(files.size() >= 7);
  std::mt19937 random(0);
  const auto step_in_use = [&] { return newest_sound_checkpoint(dir.path()).checkpoint.value_or(Checkpoint()).step; };
  for (const fs::path& file : files) {
    CAPTURE(file);
    const std::string sound = read_file(file);
    std::string flipped = sound;
    // A change in the list itself need not be noticed if it changes nothing, as in its white space.
    char& letter = flipped[file.filename() == checksums_name ? sound.rfind('"') - 1 : random() % sound.size()];
    letter = static_cast<char>(letter ^ 1 << random() % 7);
    for (const std::string& damaged : {flipped, sound.substr(0, sound.size() / 2)}) {
      write_file(file, damaged);
      CHECK(step_in_use() == 1);
    }
    fs::remove(file);
    CHECK_THAT(newest_sound_checkpoint(dir.path()).damaged.at(0).text,
               ContainsSubstring(folder.string()) && ContainsSubstring(file.filename().string()));
    write_file(file, sound);
    CHECK(step_in_use() == 2);
  }
  for (const Checkpoint& checkpoint : list_checkpoints(dir.path())) fs::remove(checkpoint.settings_file());
  CHECK_THROWS_WITH(step_in_use(), ContainsSubstring("No checkpoint is left"));
}

TEST_CASE_METHOD(Fixture, "a checkpoint shares the original model with the one before, but not its damage") {
  config.algorithm.kl_coef = 0.1;
  config.checkpoint.keep = 2;
  save(1);
  CHECK(fs::hard_link_count(save(2).base_folder() / "model.safetensors") == 2);
  std::int64_t step = 2;
  for (const char* name : {"base/model.safetensors", checksums_name}) {
    File(checkpoint_of(dir.path(), step).folder / name, File::Mode::append).write("x");
    CHECK(find_damage(save(++step).folder).empty());
  }
}

TEST_CASE_METHOD(Fixture, "a base that is written anew also mends the checkpoints before") {
  config.algorithm.kl_coef = 0.1;
  config.checkpoint.keep = 3;
  File(save(1).base_folder() / weights_name, File::Mode::append).write("flip");
  fs::remove_all(save(2).base_folder());
  save(3);
  for (const Checkpoint& checkpoint : list_checkpoints(dir.path())) CHECK(find_damage(checkpoint.folder).empty());
}

TEST_CASE_METHOD(Fixture, "a folder of something else, or a checkpoint of a later format, is refused") {
  write_file(dir / "config.json", R"({"model_type": "llama"})");
  CHECK_THROWS_WITH(find_resume(config, 0, {}, true), ContainsSubstring("something other than a run"));
  const Checkpoint checkpoint = save(1);
  CHECK_THROWS_WITH(checkpoint.open_moments(model.spec, {"momentum/"}), ContainsSubstring("lacks momentum/"));
  for (const char* name : {"state.json", checksums_name})
    write_file(checkpoint.folder / name, R"({"format_version": 2})");
  CHECK_THROWS_WITH(checkpoint.read_state(), ContainsSubstring("Upgrade Troupe"));
  CHECK_THROWS_WITH(newest_sound_checkpoint(dir.path()), ContainsSubstring("Upgrade Troupe"));
}
