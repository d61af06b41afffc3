#include <catch2/matchers/catch_matchers_string.hpp>
#include <sys/stat.h>

#include "support/files.hpp"
#include "support/refusals.hpp"
#include <troupe/engine/weights/manifest.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/models/model_folder.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using test::refusal;

namespace {

/// A copy of the example's model in `dir`, whose config.json is changed by a JSON merge patch.
fs::path tiny_folder(const test::TempDir& dir, const std::string& patch = "{}") {
  fs::path folder = dir / "model";
  fs::copy(test::source_file("examples/tiny-model"), folder);
  Json config = read_json_object(folder / "config.json");
  config.merge_patch(parse_json(patch, "patch"));
  write_json(folder / "config.json", config);
  return folder;
}

}  // namespace

TEST_CASE("sizes in config.json that would fill the memory or overflow are refused") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"num_hidden_layers": 16777216})", "from 1 to 4096"},
      {R"({"model_type": "gpt2", "n_embd": 2, "n_head": 1, "n_layer": 4097})", "from 1 to 4096"},
      {R"({"vocab_size": 18446744073709551615})", "from 1 to 16777216"},
      {R"({"hidden_size": 16777216, "num_attention_heads": 16777216, "head_dim": 16777216})", "all heads together"},
      {R"({"hidden_size": 16777216, "intermediate_size": 16777216, "num_hidden_layers": 4096})", "parameters"},
      {R"({"eos_token_id": [)" + test::listed("#", 1025) + "]}", "over 1024 tokens"}};
  for (const auto& [patch, reason] : cases) {
    const test::TempDir dir;
    const fs::path folder = tiny_folder(dir, patch);
    CHECK_THAT(refusal([&] { open_model(folder, false); }), ContainsSubstring(reason));
  }
}

TEST_CASE("an end token beyond 32 bits does not wrap around") {
  const test::TempDir dir;
  const Model model = open_model(tiny_folder(dir, R"({"eos_token_id": [4294967301, 2147483648, 3]})"), false);
  CHECK(model.end_tokens == std::vector<std::int32_t>{3, 11});
}

TEST_CASE("a shard is a file in the folder of its index, or a link from there") {
  const test::TempDir dir;
  const fs::path folder = tiny_folder(dir);
  const ModelSpec spec = open_model(folder, false).spec;
  TensorSources tensors;
  for (const WeightSpec& weight : spec.weights) {
    tensors.push_back({{weight.name, "F16", weight.shape, static_cast<std::size_t>(2 * weight.elements())},
                       [](std::size_t /*offset*/, std::span<std::byte> /*out*/) {}});
  }
  write_safetensors(dir / "blob", tensors);
  fs::create_symlink("../blob", folder / "link");
  fs::create_symlink("loop", folder / "loop");
  REQUIRE(::mkfifo((folder / "pipe").c_str(), 0600) == 0);
  const auto open_with = [&](const std::string& shard) {
    Json index;
    for (const WeightSpec& weight : spec.weights) index["weight_map"][weight.name] = shard;
    write_json(folder / "model.safetensors.index.json", index);
    return open_model(folder);
  };

  CHECK(open_with("link").weights.size() == tensors.size());
  const std::vector<std::pair<std::string, std::string>> cases = {{"../blob", "in the same folder"},
                                                                  {(dir / "blob").string(), "in the same folder"},
                                                                  {"..", "in the same folder"},
                                                                  {std::string("link\0x", 6), "in the same folder"},
                                                                  {"pipe", "is not a file"},
                                                                  {"loop", "cannot read"},
                                                                  {std::string(300, 'a'), "cannot read"}};
  for (const auto& shard : cases) CHECK_THAT(refusal([&] { open_with(shard.first); }), ContainsSubstring(shard.second));
}

TEST_CASE("a manifest that cannot be laid out is refused") {
  const auto lay_out_one = [](const TensorInfo& tensor, std::uint64_t bucket_bytes = 1 << 20) {
    return lay_out({.bucket_bytes = bucket_bytes, .tensors = {tensor}});
  };
  CHECK(lay_out_one({"a", "F32", {1024, 512}, 2 << 20}).size() == 2);
  CHECK_THROWS_WITH(lay_out_one({"a", "F32", {0, 4}, 16}), ContainsSubstring("each row"));
  CHECK_THROWS_WITH(lay_out_one({"a", "F32", {17, 4}, 16}), ContainsSubstring("each row"));
  CHECK_THROWS_WITH(lay_out_one({"a", "F32", {1, 4}, std::size_t{1} << 59}), ContainsSubstring("slices"));
  CHECK_THROWS_WITH(lay_out_one({"a", "F32", {std::int64_t{1} << 40, 1 << 30, 4}, 16}), ContainsSubstring("counted"));
  CHECK_THROWS_WITH(lay_out_one({"a", "F32", {4}, std::size_t{1} << 30}, 8), ContainsSubstring("sync.bucket_mib"));
  CHECK_THROWS_WITH(lay_out_one({"a", "F32", {4}, 16}, ~std::uint64_t{0}), ContainsSubstring("4 GiB"));
  CHECK_THROWS_WITH(lay_out({.bucket_bytes = 8, .source_starts = {2, 1}}), ContainsSubstring("in order"));
}
