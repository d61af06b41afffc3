#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/refusals.hpp"
#include <troupe/io/bounded_read.hpp>
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/limits.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using test::listed;
using test::refusal;

namespace {

/// Returns the error for a file with this header and 8 bytes of data.
std::string header_refusal(const std::string& header) {
  const test::TempDir dir;
  const std::uint64_t size = header.size();
  File(dir / "t", File::Mode::replace)
      .write(std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + "01234567");
  return refusal([&] { open_safetensors(dir / "t"); });
}

struct Counted {
  static inline int made = 0;
  Counted() { ++made; }
  std::string text;

  TROUPE_WIRE(text)
};

struct Message {
  bool flag = false;
  std::vector<Counted> list;

  TROUPE_WIRE(flag, list)
};

}  // namespace

TEST_CASE("a file over its limit is refused unread, and one without an end at the limit") {
  const test::TempDir dir;
  write_file(dir / "a.json", "{}");
  CHECK(read_bounded(dir / "a.json", 2) == "{}");
  fs::resize_file(dir / "a.json", max_json_bytes + 1);
  CHECK_THAT(refusal([&] { read_json_object(dir / "a.json"); }), ContainsSubstring("a.json is larger than 256 MiB"));
  CHECK_THAT(refusal([] { read_bounded("/dev/zero", 1 << 20); }), ContainsSubstring("larger than 1 MiB"));
}

TEST_CASE("JSON has a limit on its depth and on its values") {
  const auto nested = [](std::size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  CHECK(to_text(parse_json(nested(max_json_depth), "a")) == nested(max_json_depth));
  CHECK_THAT(refusal([&] { parse_json(nested(max_json_depth + 1), "a"); }), ContainsSubstring("200 levels"));
  CHECK_THAT(refusal([] { parse_json('[' + listed("0", max_json_values) + ']', "a"); }),
             ContainsSubstring("over 5000000 values"));
}

// In quadratic time this would outlast the test's time limit.
TEST_CASE("a wide object is read as a table, or else in order and up to a limit") {
  const auto object = [](std::size_t keys) { return '{' + listed(R"("key #": {})", keys) + R"(, "key 0": 7})"; };
  CHECK(parse_sorted_json(object(1'000'000), "a").size() == 1'000'000);
  CHECK_THAT(refusal([&] { parse_json(object(1'000'000), "a"); }), ContainsSubstring("too many keys"));
  const Json wide = parse_json(object(10'000), "a");
  CHECK(wide.front() == 7);
  CHECK(std::prev(wide.end()).key() == "key 9999");
}

TEST_CASE("rows of any length and line end are read, up to a limit on the line") {
  const test::TempDir dir;
  const std::vector<std::size_t> lengths{0, 65'510, 1, 200'000, 65'536, 3};
  for (const char* end : {"\n", "\r\n", "\r"}) {
    std::string text;
    for (const std::size_t length : lengths) text += R"({"a": ")" + std::string(length, 'x') + "\"}" + end;
    write_file(dir / "rows.jsonl", text);
    std::vector<std::size_t> read;
    read_jsonl(dir / "rows.jsonl", [&](const JsonRow& row) { read.push_back(row.field_as_written("a", "").size()); });
    CHECK(read == lengths);
  }
  write_file(dir / "rows.jsonl", "{}\n");
  fs::resize_file(dir / "rows.jsonl", std::size_t{1} << 36);
  CHECK_THAT(refusal([&] { read_jsonl(dir / "rows.jsonl", [](const JsonRow&) {}); }),
             ContainsSubstring("line 2: longer than 64 MiB"));
}

TEST_CASE("a safetensors header with wild sizes is refused") {
  const auto entry = [](std::string_view dtype, std::string_view shape, std::string_view offsets) {
    return fmt::format(R"({{"dtype": "{}", "shape": [{}], "data_offsets": [{}]}})", dtype, shape, offsets);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {entry("F32", "1e300", "0, 4"), "no list of up to 32 sizes"},
      {entry("F32", "1.5", "0, 4"), "no list of up to 32 sizes"},
      {entry("I64", "-1", "0, 8"), "no list of up to 32 sizes"},
      {entry("F32", listed("1", 33), "0, 4"), "no list of up to 32 sizes"},
      {"7", "no list of up to 32 sizes"},
      {entry("I64", "4294967296, 4294967296", "0, 8"), "does not match"},
      {entry("F32", "0, 4294967296, 4294967296", "0, 0"), "does not match"},
      {entry("F32", "1", "0, 1e300"), "malformed"},
      {entry("F32", "1", "0"), "malformed"},
      {entry("F32", "2", "0, 8") + R"(, "b": )" + entry("F32", "1", "4, 8"), "overlap"}};
  for (const auto& [tensor, reason] : cases) {
    CAPTURE(tensor);
    CHECK_THAT(header_refusal(R"({"a": )" + tensor + '}'), ContainsSubstring(reason));
  }
  CHECK_THAT(header_refusal('{' + listed(R"("#": 0)", max_tensors + 1) + '}'), ContainsSubstring("500000 tensors"));
}

TEST_CASE("the wire makes only the elements that a message holds, and any byte is a valid flag") {
  std::string bytes(1, '\x7F');
  CHECK(wire::encode(wire::decode<Message>(bytes + std::string(8, '\0'))).front() == 1);
  wire::put(bytes, std::uint64_t{1000});
  CHECK_THROWS_AS(wire::decode<Message>(bytes + std::string(1000, '\xFF')), Error);
  CHECK(Counted::made == 1);
}
