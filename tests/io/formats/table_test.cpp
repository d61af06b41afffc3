#include <random>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/refusals.hpp"
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/table.hpp>
#include <troupe/io/glob.hpp>
#include <troupe/io/text/utf8.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using test::refusal;

namespace {

Json rows_of(const std::string& name, const std::string& bytes) {
  const test::TempDir dir;
  File(dir / name, File::Mode::replace).write(bytes);
  Json rows = Json::array();
  read_table(dir / name, {{"prompt", "answer"}},
             [&](std::string_view object, RowPlace place) { rows.push_back(parse_json(object, name, place.line)); });
  return rows;
}

std::string random_text(std::mt19937& random, std::size_t max_pieces) {
  const std::vector<std::string> pieces{"a", "7",  ",", ";", "\t", "|",  "\"",  "\n",
                                        " ", "\\", "}", "[", "é",  "😀", "\x01"};
  std::string text = "x";
  for (std::size_t left = random() % max_pieces; left > 0; --left) text += pieces[random() % pieces.size()];
  return text;
}

std::string replaced(std::string_view text, char from, std::string_view to) {
  std::string result;
  for (const char& byte : text) result += byte == from ? to : std::string_view(&byte, 1);
  return result;
}

std::string utf16(std::string_view text, bool big_endian) {
  std::string bytes;
  const auto unit = [&](char32_t code) {
    for (const int shift : {big_endian ? 8 : 0, big_endian ? 0 : 8}) bytes += static_cast<char>(code >> shift);
  };
  unit(0xFEFF);
  for (; !text.empty(); text.remove_prefix(first_char(text).size)) {
    const char32_t code = first_char(text).code;
    if (code > 0xFFFF) unit(0xD7C0 + (code >> 10));
    unit(code > 0xFFFF ? 0xDC00 + (code & 0x3FF) : code);
  }
  return bytes;
}

}  // namespace

TEST_CASE("table: any rows read back from any format, encoding and line end") {
  for (unsigned seed = 0; seed < 96; ++seed) {
    std::mt19937 random(seed);
    const char separator = ",;\t|"[random() % 4];
    const auto cell = [&](const std::string& text) {
      const bool plain = text.find_first_of(std::string{separator, '"', '\n'}) == std::string::npos;
      return plain ? text : '"' + replaced(text, '"', "\"\"") + '"';
    };
    Json rows = Json::array();
    std::string lines, csv = std::string(seed % 5 == 0 ? "My prompts\n\n" : "") + "prompt" + separator + "answer\n";
    for (int i = 0; i < 6; ++i) {
      // Some cross the pieces that a file is read in.
      const std::string prompt = random_text(random, seed % 7 == 0 ? 30'000 : 12), answer = random_text(random, 3);
      rows.push_back({{"prompt", prompt}, {"answer", answer}});
      const char* end = random() % 3 == 0 ? "\n \n" : "\n";
      lines += to_text(rows.back()) + end;
      csv += cell(prompt) + separator + cell(answer) + end;
      REQUIRE(json_as_written(rows.back()) == to_text(rows.back()));
    }
    const std::string array = to_text(rows, seed % 2 == 0 ? 2 : -1);
    for (const auto& [name, clean] : {std::pair("t.jsonl", lines), {"t.json", array}, {"t.CSV", csv}}) {
      const std::string text = replaced(clean, '\n', std::array{"\n", "\r\n", "\r"}[seed % 3]);
      const std::array encoded{text, "\xEF\xBB\xBF" + text, utf16(text, false), utf16(text, true)};
      CAPTURE(seed, name);
      REQUIRE(rows_of(name, encoded[seed % 4]) == rows);
    }
  }
}

TEST_CASE("table: CSV as spreadsheets and pandas save it") {
  const std::string text =
      GENERATE("prompt,answer\n\"a, b\",007\nc,", "sep=;\nprompt;answer\na, b;007\nc;\n;\n;\n",
               "Exported,2024\nAnswer,none\n\nprompt ,answer ,\n\"a, b\",007,\nc,,\n",
               "prompt, answer\n\"a, b\", \"007\"\nc, \n", ",prompt,answer\n0,\"a, b\",007\n1,c,\n");
  CHECK(to_text(rows_of("t.csv", text)) == R"([{"prompt":"a, b","answer":"007"},{"prompt":"c","answer":null}])");
}

TEST_CASE("table: a file that cannot be read for sure is refused with the cause") {
  const std::vector<std::array<std::string, 3>> cases{
      {"t.csv", "prompt,answer\n\"a\nb\",1\nc, d,2\n", "line 4: the header has 2 cells and this row has 3"},
      {"t.csv", "prompt,answer\ra,1\rb\r", "line 3: the header has 2 cells and this row has 1"},
      {"t.csv", "prompt,answer\n\"a,1\nb,2\n", "line 2: a quote is never closed"},
      {"t.csv", "prompt,answer\n\"a\" b,1\n", "line 2: text follows a closing quote"},
      {"t.csv", "prompt,answer\n\"a,1\nb,2\n\"c\",3\n", "line 2: text follows a closing quote"},
      {"t.csv", "prompt,answer\nJos\xE9,1\n", "line 2: not UTF-8"},
      {"t.csv", "prompt,prompt\na,b\n", "two columns are named"},
      {"t.csv", "PK\x03\x04", "spreadsheet"},
      {"t.txt", "prompt,answer\n", "end its name in .csv"},
      {"t.json", "[{},\r\n{}\r\n{}]", "line 3: expected a comma"},
      {"t.json", "[{},\n", "line 2: expected an object, but found its end"},
      {"t.json", "[{}]\n[{}]", "expected the end of the file"},
      {"t.json", "[{},\n{\"a\":\n x}]", "line 3"},
      {"t.json", "{\n\"data\": []}", "several lines"},
      {"t.jsonl", "// mine\n{}", "a comment"},
      {"t.jsonl", "\x1F\x8B", "gzip"},
      {"t.jsonl", utf16("{}", false).substr(2), "UTF-16 without"},
      {"t.jsonl", utf16("{}", false) + 'x', "broken UTF-16"},
      {"t.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"t.parquet", "PAR1 and no more", "cannot be read as Parquet"}};
  for (const auto& bad : cases) CHECK_THAT(refusal([&] { rows_of(bad[0], bad[1]); }), ContainsSubstring(bad[2]));
}

TEST_CASE("table: numbers keep their spelling") {
  const std::string text = R"({"a":[1.50,1e2,-0.0,98765432109876543210,7,true,null],"b":{"c":"\u0000é"}})";
  CHECK(json_as_written(parse_as_written(text, "text")) == text);
}

TEST_CASE("a typed file may have comments, and its usual slips are named") {
  const std::string text = "// a \"\n{\"a\": \"//,]\\\"#\", /* b,\n*/ \"c\": [1, 2] // d\n}";
  CHECK(to_text(parse_typed_object(text, "run.json")) == R"({"a":"//,]\"#","c":[1,2]})");
  for (const auto& slip : {std::pair("{\n\"a\": 1,\n}", "line 3, column 1: not valid JSON: remove the comma"),
                           {"# mine\n{}", "start with //"},
                           {"{\n/* a", "run.json, line 2"},
                           {R"({"a": {"b": 1, "b": 2}})", "there twice"}}) {
    CHECK_THAT(refusal([&] { parse_typed_object(slip.first, "run.json"); }), ContainsSubstring(slip.second));
  }
}

TEST_CASE("glob: files in order, under a folder whose name looks like a pattern") {
  const test::TempDir dir;
  const fs::path top = dir / "copy [2]";
  fs::create_directories(top / "sub/deep.csv");
  fs::create_directory_symlink(top, top / "sub/loop");
  for (const char* name : {"b.csv", "a.csv", ".a.csv", "a.txt", "sub/deep.csv/c.csv"}) write_file(top / name, "");
  CHECK(glob(top / "*.csv") == std::vector{top / "a.csv", top / "b.csv"});
  CHECK(glob(top / "**/*.csv") == std::vector{top / "a.csv", top / "b.csv", top / "sub/deep.csv/c.csv"});
  CHECK(glob(top / "[b-c].cs?") == std::vector{top / "b.csv"});
  CHECK(glob(top / "absent/*").empty());
}
