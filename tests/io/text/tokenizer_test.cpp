#include <algorithm>
#include <future>
#include <iterator>
#include <random>
#include <sstream>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/hub.hpp"
#include "support/refusals.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/text/tokenizer.hpp>
#include <troupe/io/text/utf8.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using Ids = std::vector<std::int32_t>;

namespace {

/// A small tokenizer, changed by a JSON merge patch.
Tokenizer toy(std::string_view patch = "{}") {
  Json file = Json::parse(R"({
    "pre_tokenizer": {"type": "ByteLevel"},
    "model": {"vocab": {"a": 0, "b": 1, "c": 2, "Ġ": 3, "-": 4, "ab": 5, "bc": 6, "abc": 7, "aa": 8, "Ã": 9, "©": 10}}
  })");
  file.merge_patch(Json::parse(patch));
  return Tokenizer::from_json(file.dump(), "toy.json");
}

/// Returns a toy in the manner of Llama 2. Its only bytes are those of "é", a line feed and the first of "語".
Tokenizer toy_with_fallback(std::string_view patch = "{}") {
  Json file = Json::parse(R"({
    "added_tokens": [{"id": 1, "content": "<s>", "special": true}],
    "normalizer": {"type": "Sequence", "normalizers": [
      {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
      {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
    "model": {"byte_fallback": true, "unk_token": "?", "fuse_unk": true, "merges": ["▁ a", "a a", "▁ ▁"], "vocab": {
      "?": 0, "<s>": 1, "<0xC3>": 2, "<0xA9>": 3, "<0x0A>": 4, "<0xE8>": 5, "▁": 6, "a": 7, "▁a": 8, "aa": 9, "▁▁": 10}}
  })");
  file.merge_patch(Json::parse(patch));
  return Tokenizer::from_json(file.dump(), "toy.json");
}

Tokenizer smollm2() { return Tokenizer::from_file(test::smollm2_folder() / "tokenizer.json"); }

std::vector<std::string> split(std::string_view text, std::string_view separator) {
  std::vector<std::string> parts;
  for (auto end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  if (!text.empty()) parts.emplace_back(text);
  return parts;
}

/// Returns Qwen2's normalizer and split in front of this vocabulary and these merges.
Tokenizer with_qwen2_steps(std::string_view vocabulary, const Json& merges) {
  constexpr std::string_view pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                                       R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string file = fmt::format(R"({{
    "normalizer": {{"type": "NFC"}},
    "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
      {{"type": "Split", "pattern": {{"Regex": {}}}, "behavior": "Isolated"}},
      {{"type": "ByteLevel", "use_regex": false}}]}},
    "model": {{"type": "BPE", "vocab": {}, "merges": {}}}}})",
                                       to_text(pattern), vocabulary, to_text(merges));
  return Tokenizer::from_json(file, "qwen2");
}

std::string repeat(std::string_view text, std::size_t bytes) {
  std::string out;
  while (out.size() < bytes) out += text;
  return out;
}

}  // namespace

TEST_CASE("Qwen2 gives the published ids") {
  const Tokenizer tokenizer =
      with_qwen2_steps(read_file(test::shared_file("qwen2.5-0.5b-instruct/vocab.json")),
                       split(read_file(test::shared_file("qwen2.5-0.5b-instruct/merges.txt")), "\n"));
  const auto texts =
      split(read_file(test::shared_file("tokenizer_vectors/ggml-vocab-qwen2.gguf.inp")), "\n__ggml_vocab_test__\n");
  const auto lines = split(read_file(test::shared_file("tokenizer_vectors/ggml-vocab-qwen2.gguf.out")), "\n");
  REQUIRE(texts.size() == 46);
  REQUIRE(lines.size() == 46);
  for (std::size_t i = 0; i < texts.size(); ++i) {
    std::istringstream line(lines[i]);
    const Ids expected{std::istream_iterator<std::int32_t>(line), {}};
    CHECK(tokenizer.encode(texts[i], false) == expected);
    CHECK(tokenizer.decode(expected, false) == texts[i]);
  }
}

TEST_CASE("SmolLM2 gives the ids of the reference tokenizer") {
  const Tokenizer tokenizer = smollm2();
  CHECK(tokenizer.size() == 49152);
  CHECK(tokenizer.find("Ġthe") == 260);
  CHECK(tokenizer.token_bytes(260) == " the");
  CHECK(tokenizer.encode("Hello world", true) == Ids{19556, 905});
  CHECK(tokenizer.encode("<|im_start|>user\nWhat's 1234 + 5.6?<|im_end|>\n", false) ==
        Ids{1, 4093, 198, 1780, 506, 216, 33, 34, 35, 36, 1232, 216, 37, 30, 38, 47, 2, 198});
  CHECK(tokenizer.encode("  two  spaces \n\n\ttab ", false) == Ids{216, 827, 216, 5600, 38028, 197, 15999, 216});
  CHECK(tokenizer.encode("naïve 日本語 🦙", false) ==
        Ids{3546, 46494, 17097, 241, 115, 40993, 179, 120, 248, 15107, 116, 243});
  CHECK(tokenizer.encode("x \u180E\u180Ey", false) == Ids{104, 15822, 250, 232, 172, 250, 232, 105});
  // Its vocabulary lacks these two bytes.
  CHECK(tokenizer.encode("a\004b\035 c", false) == Ids{81, 82, 265});
}

TEST_CASE("random text survives a round trip on several threads, and random ids decode to valid text") {
  const Tokenizer tokenizer = smollm2();
  const auto count_faults = [&](unsigned seed) {
    const std::vector<std::string> parts = {"the", " ",  "\n",         "7",  "'s",  "é",
                                            "語",  "🦙", "<|im_end|>", "<|", "ing", "."};
    std::mt19937 random(seed);
    int faults = 0;
    for (int round = 0; round < 500; ++round) {
      std::string text;
      Ids ids(random() % 20);
      for (std::int32_t& id : ids) {
        text += parts[random() % parts.size()];
        id = static_cast<std::int32_t>(random() % 300) - 5;
      }
      if (tokenizer.decode(tokenizer.encode(text, false), false) != text) ++faults;
      if (!is_valid_utf8(tokenizer.decode(ids, false))) ++faults;
    }
    return faults;
  };
  auto other = std::async(std::launch::async, count_faults, 1);
  CHECK(count_faults(2) == 0);
  CHECK(other.get() == 0);
}

TEST_CASE("a megabyte without a break is encoded whole") {
  const auto model = nlohmann::json::parse(read_file(test::smollm2_folder() / "tokenizer.json"))["model"];
  const Tokenizer tokenizer = with_qwen2_steps(model["vocab"].dump(), model["merges"]);
  for (const std::string_view unit : {"a", " ", "語"}) {
    const std::string text = repeat(unit, 1'000'000);
    CHECK((tokenizer.decode(tokenizer.encode(text, false), false) == text));
  }
  const std::string marks = repeat("\u0301\u0323", 1'000'000);
  CHECK(tokenizer.decode(tokenizer.encode(marks, false), false).starts_with("\u0323\u0323"));
}

TEST_CASE("merges go by rank, then from the left, as strings or as pairs") {
  CHECK(toy().encode("abc", true) == Ids{0, 1, 2});
  CHECK(toy(R"({"model": {"merges": ["b c", "a b", "a a"]}})").encode("abc aaa", true) == Ids{0, 6, 3, 8, 0});
  CHECK(toy(R"({"model": {"merges": [["a", "b"], ["b", "c"], ["ab", "c"]]}})").encode("abc", true) == Ids{7});
  CHECK(toy(R"({"model": {"ignore_merges": true}})").encode("abc ab", true) == Ids{7, 3, 0, 1});
}

TEST_CASE("a byte outside the vocabulary is dropped or unknown") {
  CHECK(toy(R"({"model": {"merges": ["a b"]}})").encode("axyb", true) == Ids{5});
  CHECK(toy(R"({"model": {"unk_token": "-"}})").encode("axyb", true) == Ids{0, 4, 4, 1});
  CHECK(toy(R"({"model": {"unk_token": "-", "fuse_unk": true}})").encode("axyb", true) == Ids{0, 4, 1});
}

TEST_CASE("decoding skips ids outside the vocabulary and mends cut characters") {
  const Tokenizer tokenizer = toy(R"({"added_tokens": [{"id": 15, "content": "<end>", "special": true}]})");
  CHECK(tokenizer.size() == 16);
  CHECK(tokenizer.find("<end>") == 15);
  CHECK_FALSE(tokenizer.find("<start>"));
  CHECK(tokenizer.is_special(15));
  CHECK_FALSE(tokenizer.is_special(16));
  CHECK(tokenizer.token_bytes(9) == "\xC3");
  CHECK(tokenizer.decode(Ids{9, -1, 12, 99, 10, 15, 9}, false) == "é<end>\uFFFD");
  CHECK(tokenizer.decode(Ids{0, 15, 1}, true) == "ab");
}

TEST_CASE("added tokens match by their flags") {
  const Tokenizer tokenizer = toy(R"({"normalizer": {"type": "NFKC"}, "added_tokens": [
    {"id": 11, "content": "<l>", "lstrip": true}, {"id": 12, "content": "<r>", "rstrip": true},
    {"id": 13, "content": "cc", "single_word": true}, {"id": 14, "content": "<r>>"},
    {"id": 15, "content": "<s>", "normalized": false}]})");
  CHECK(tokenizer.encode("a  <l> <r>  b", false) == Ids{0, 11, 3, 12, 1});
  CHECK(tokenizer.encode("<r>>", false) == Ids{14});
  CHECK(tokenizer.encode("cc-acc", false) == Ids{13, 4, 0, 2, 2});
  CHECK(tokenizer.encode("＜l＞＜s＞<s>", false) == Ids{11, 15});
  CHECK(tokenizer.encode("e\u0301", false) == Ids{9, 10});
}

TEST_CASE("a template adds its tokens only when asked") {
  const Tokenizer tokenizer = toy(R"({"post_processor": {"type": "Sequence", "processors": [{"type": "ByteLevel"}, {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "begin"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "end"}}],
    "special_tokens": {"begin": {"ids": [7]}, "end": {"ids": [8]}}}]}})");
  CHECK(tokenizer.encode("a", true) == Ids{7, 0, 8});
  CHECK(tokenizer.encode("", true) == Ids{7, 8});
  CHECK(tokenizer.encode("a", false) == Ids{0});
}

TEST_CASE("a split treats its matches by its behavior") {
  const auto words = [](std::string_view behavior) {
    const Tokenizer tokenizer = toy(fmt::format(R"({{
      "model": {{"ignore_merges": true, "vocab": {{"a-": 11, "-b": 12, "--": 13}}}},
      "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
        {{"type": "Split", "pattern": {{"String": "-"}}, "behavior": "{}"}},
        {{"type": "ByteLevel", "use_regex": false}}]}}}})",
                                                behavior));
    return tokenizer.encode("a--b", false);
  };
  CHECK(words("Isolated") == Ids{0, 4, 4, 1});
  CHECK(words("Removed") == Ids{0, 1});
  CHECK(words("MergedWithPrevious") == Ids{11, 4, 1});
  CHECK(words("MergedWithNext") == Ids{0, 4, 12});
  CHECK(words("Contiguous") == Ids{0, 13, 1});
  CHECK(toy(R"({"pre_tokenizer": {"add_prefix_space": true}})").encode("a", false) == Ids{3, 0});
}

TEST_CASE("a character outside the vocabulary falls back on its bytes, or is unknown") {
  const Tokenizer tokenizer = toy_with_fallback();
  CHECK(tokenizer.encode("a é\n<s>a", true) == Ids{8, 6, 2, 3, 4, 1, 8});
  CHECK(tokenizer.encode("語語a", true) == Ids{6, 0, 7});
  CHECK(toy_with_fallback(R"({"model": {"fuse_unk": false}})").encode("語語a", true) == Ids{6, 0, 0, 7});
  CHECK(tokenizer.encode("", true).empty());
  for (const std::string_view unit : {"a", " ", "é"}) {
    const std::string text = repeat(unit, 1'000'000);
    CHECK((tokenizer.decode(tokenizer.encode(text, false), false) == text));
  }
}

TEST_CASE("decoding drops the first space, and a limit counts the bytes that a sampler has seen") {
  const Tokenizer tokenizer = toy_with_fallback();
  const Ids ids{1, 8, 2, 99, 3, 8, 4, 5};
  CHECK(tokenizer.token_bytes(8) == " a");
  CHECK(tokenizer.decode(ids, true) == "aé a\uFFFD\uFFFD");
  CHECK(tokenizer.decode(ids, false) == "<s> aé a\uFFFD\uFFFD");
  CHECK(tokenizer.decode(ids, true, 7) == "aé a\n");
  CHECK(tokenizer.decode(ids, true, 5) == "aé ");
  CHECK(tokenizer.decode(ids, true, 1).empty());
}

TEST_CASE("what a byte-fallback tokenizer has beyond Llama's is refused by name") {
  const std::string replace = R"({"type": "Replace", "pattern": {"String": "a"}, "content": "b"})";
  const std::string metaspace = R"({"type": "Metaspace", "replacement": "▁"})";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"decoder": null})", "decoder is absent"},
      {R"({"decoder": {"type": "ByteLevel"}})", "ByteLevel"},
      {R"({"decoder": {"decoders": [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})", "then Strip"},
      {R"({"decoder": {"decoders": [{"type": "Fuse"}, {"type": "Strip", "content": " ", "stop": 1}]}})",
       "at the start"},
      {R"({"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}})", "Regex"},
      {R"({"normalizer": {"type": "Replace", "pattern": {"String": ""}, "content": " "}})", "one character"},
      {R"({"normalizer": {"normalizers": [)" + test::listed(replace, 2) + "]}}", "only one"},
      {R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [)" + test::listed(metaspace, 2) + "]}}", "only one"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "last"}})", "last"}};
  for (const auto& entry : cases) {
    CHECK_THAT(test::refusal([&] { toy_with_fallback(entry.first); }), ContainsSubstring(entry.second));
  }
}

TEST_CASE("an unsupported or damaged tokenizer is refused by name") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "Unigram"},
      {R"({"model": {"byte_fallback": true}})", "model.byte_fallback"},
      {R"({"model": {"dropout": 0.1}})", "model.dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "model.end_of_word_suffix"},
      {R"({"model": {"merges": ["c a"]}})", "lacks 'ca'"},
      {R"({"model": {"merges": [["a"]]}})", "pairs of strings"},
      {R"({"model": {"vocab": {"z": 2000000000}}})", "'z' an id"},
      {R"({"model": {"vocab": {"z": 0}}})", "second token"},
      {R"({"model": null})", "model is missing"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]}})", "Precompiled"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "Whitespace"},
      {R"({"pre_tokenizer": null})", "ends with ByteLevel"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}, "behavior": "Isolated"}})", "pattern"},
      {R"({"post_processor": {"type": "BertProcessing"}})", "BertProcessing"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"added_tokens": [{"content": "<s>"}]})", "added_tokens[0].id"},
      {R"({"added_tokens": [{"id": 11, "content": "a"}]})", "already has id 0"}};
  for (const auto& [patch, name] : cases) {
    CHECK_THROWS_AS(toy(patch), InputError);
    CHECK_THROWS_WITH(toy(patch), ContainsSubstring("toy.json") && ContainsSubstring(name));
  }
  CHECK_THROWS_WITH(Tokenizer::from_json("{\"model\":\n{", "cut.json"), ContainsSubstring("cut.json, line 2"));
  CHECK_THROWS_AS(Tokenizer::from_json("[]", "list.json"), InputError);
}

TEST_CASE("a tokenizer past a limit is refused") {
  const auto added = [](const std::string& tokens) { return R"({"added_tokens": [)" + tokens + "]}"; };
  std::string long_tokens = R"({"id": 11, "content": "<s>"})";
  for (int id = 12; id < 2100; ++id) long_tokens += fmt::format(R"(, {{"id": {0}, "content": "{0:x<1000}"}})", id);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"model": {"vocab": {")" + repeat("a", 16385) + R"(": 11}}})", "a token of over 16384 bytes"},
      {added(R"({"id": 11, "content": ")" + repeat("a", 1025) + "\"}"), "added_tokens[0] has over 1024 bytes"},
      {added(long_tokens), "over 2000000 bytes"},
      {R"({"normalizer": {"type": "Sequence", "normalizers": [)" + test::listed("null", 1025) + "]}}", "1024 entries"},
      {R"({"x": )" + repeat("[", 200) + repeat("]", 200) + '}', "200 levels"},
      {fmt::format(R"({{"post_processor": {{"type": "TemplateProcessing", "single": [{}],
                      "special_tokens": {{"s": {{"ids": [{}]}}}}}}}})",
                   test::listed(R"({"SpecialToken": {"id": "s"}})", 40), test::listed("0", 40)),
       "adds over 1024 tokens"}};
  for (const auto& entry : cases) CHECK_THAT(test::refusal([&] { toy(entry.first); }), ContainsSubstring(entry.second));
  const std::string merges = R"({"model": {"merges": [)" + test::listed(R"("")", (1 << 22) + 1) + "]}}";
  CHECK_THAT(test::refusal([&] { Tokenizer::from_json(merges, "toy.json"); }), ContainsSubstring("4194304 entries"));
}

TEST_CASE("backtracking has one bound for a whole text, and past it the tokenizer is at fault") {
  const Tokenizer tokenizer = toy(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
    {"type": "Split", "pattern": {"String": "-"}, "behavior": "Removed"},
    {"type": "Split", "pattern": {"Regex": "(a+)+$"}, "behavior": "Isolated"}, {"type": "ByteLevel"}]}})");
  const std::string word = repeat("a", 18) + "b-";
  CHECK(tokenizer.encode(word, false).size() == 19);
  CHECK_THAT(test::refusal([&] { tokenizer.encode(repeat(word, 100'000), false); }),
             ContainsSubstring("toy.json: pre_tokenizer") && ContainsSubstring("gave up"));
}
