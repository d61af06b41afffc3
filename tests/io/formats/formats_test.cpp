#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/formats/wire.hpp>
#include <troupe/io/terminal.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

struct Inner {
  std::string text;
  std::vector<float> numbers;

  TROUPE_WIRE(text, numbers)
};

struct Outer {
  double number = 0;
  std::vector<Inner> list;

  TROUPE_WIRE(number, list)
};

TensorSource tensor_of(const std::string& name, const std::string& bytes) {
  return {{name, "BF16", {std::ssize(bytes) / 2}, bytes.size()}, [bytes](std::size_t offset, std::span<std::byte> out) {
            std::memcpy(out.data(), &bytes[offset], out.size());
          }};
}

}  // namespace

TEST_CASE("answers are read as they are written") {
  const test::TempDir dir;
  write_file(dir / "rows.jsonl",
             "\xEF\xBB\xBF{\"a\": \"007\"}\r\n\n{\"a\": \"1.0\"}\n{\"a\": 7}\n{\"b\": {\"a\": 2.5}, \"a\": 1.50, "
             "\"c\": [3.5]}\n"
             " \n{\"a\": 98765432109876543210}\n{\"a\": true}");
  std::vector<std::string> answers;
  read_jsonl(dir / "rows.jsonl", [&](const JsonRow& row) { answers.push_back(row.field_as_written("a", "")); });
  CHECK(answers == std::vector<std::string>{"007", "1.0", "7", "1.50", "98765432109876543210", "true"});
}

TEST_CASE("a bad row is named by its line") {
  const test::TempDir dir;
  const auto read = [&](const char* text) {
    write_file(dir / "rows.jsonl", text);
    read_jsonl(dir / "rows.jsonl", [](const JsonRow& row) { row.field("a", "Add it"); });
  };
  CHECK_THROWS_WITH(read("{\"a\": 1}\n\n{\"a\": null, \"b\": 1}"),
                    ContainsSubstring("line 3: the field \"a\"") && ContainsSubstring("\"b\""));
  CHECK_THROWS_WITH(read("{\"a\": 1}\n{\"a\": "), ContainsSubstring("rows.jsonl, line 2"));
  CHECK_THROWS_WITH(read("[{\"a\": 1}]"), ContainsSubstring("JSON Lines"));
}

TEST_CASE("safetensors read back, and a file that is cut anywhere is refused") {
  const test::TempDir dir;
  const TensorSources tensors{tensor_of("b", "abcdef"), tensor_of("empty", ""), tensor_of("a", "0123")};
  write_safetensors(dir / "t", tensors);
  const auto stored = open_safetensors(dir / "t");
  REQUIRE(stored.size() == 3);
  std::string piece(2, ' ');
  stored.at("a").read(2, std::as_writable_bytes(std::span(piece)));
  CHECK(piece == "23");
  CHECK(stored.at("b").shape == std::vector<std::int64_t>{3});

  const std::string whole = read_file(dir / "t");
  for (std::size_t size = 0; size < whole.size(); ++size) {
    File(dir / "cut", File::Mode::replace).write(whole.substr(0, size));
    CHECK_THROWS_AS(open_safetensors(dir / "cut"), InputError);
  }
}

TEST_CASE("a safetensors header with a changed byte opens within its file or is refused") {
  const test::TempDir dir;
  write_safetensors(dir / "t", TensorSources{tensor_of("a", "0123"), tensor_of("b", "abcdef")});
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string bytes = read_file(dir / "t");
    bytes[random() % bytes.size()] = "0123456789-[]{}\",:"[random() % 18];
    File(dir / "changed", File::Mode::replace).write(bytes);
    try {
      for (const auto& [name, tensor] : open_safetensors(dir / "changed")) CHECK(tensor.bytes <= 10);
    } catch (const InputError& error) {
      CHECK_THAT(error.what(), ContainsSubstring("changed"));
    }
  }
}

TEST_CASE("the wire keeps every bit, and refuses a message of the wrong length") {
  using Limits = std::numeric_limits<float>;
  const Outer sent{NAN, {{std::string("a\0b", 3), {Limits::infinity(), Limits::denorm_min()}}, {}}};
  const std::string bytes = wire::encode(sent);
  const auto got = wire::decode<Outer>(bytes);
  CHECK(std::isnan(got.number));
  REQUIRE(got.list.size() == 2);
  CHECK(got.list[0].text == sent.list[0].text);
  CHECK(got.list[0].numbers == sent.list[0].numbers);
  for (std::size_t size = 0; size < bytes.size(); ++size)
    CHECK_THROWS_AS(wire::decode<Outer>(bytes.substr(0, size)), Error);
  CHECK_THROWS_AS(wire::decode<Outer>(bytes + 'x'), Error);
}

TEST_CASE("text for a terminal keeps its lines and loses its escapes") {
  const std::string shown = printable_lines("a\x1b[2J\nb\r");
  CHECK(shown.find_first_of("\x1b\r") == std::string::npos);
  CHECK_THAT(shown, ContainsSubstring("[2J\nb"));
}
