#include "support/files.hpp"

#include <catch2/matchers/catch_matchers_string.hpp>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("a written file reads back and leaves nothing beside it") {
  const test::TempDir dir;
  write_file(dir / "a", "old");
  write_file(dir / "a", std::string("new\0text", 8));
  CHECK(read_file(dir / "a") == std::string("new\0text", 8));
  CHECK(std::distance(fs::directory_iterator(dir.path()), {}) == 1);
  CHECK_THROWS_AS(read_file(dir / "absent"), InputError);
  CHECK_THROWS_AS(read_file(dir.path()), InputError);
}

TEST_CASE("a lock has one holder at a time") {
  const test::TempDir dir;
  File second(dir / "lock", File::Mode::append);
  {
    File first(dir / "lock", File::Mode::append);
    CHECK(first.try_lock());
    CHECK_FALSE(second.try_lock());
  }
  CHECK(second.try_lock());
}

TEST_CASE("paths start at their base") {
  CHECK(resolve_path("../b/", "/a/c") == "/a/b");
  CHECK(resolve_path("/x", "/a") == "/x");
  CHECK(resolve_path("~x", "/a") == "/a/~x");
}

TEST_CASE("bad JSON is refused with its line and column") {
  CHECK_THROWS_WITH(parse_json("{\n  \"a\": x}", "run.json"), ContainsSubstring("run.json, line 2, column 8"));
  CHECK_THROWS_WITH(parse_json("[1,", "rows.jsonl", 7), ContainsSubstring("rows.jsonl, line 7"));
  CHECK_THROWS_AS(parse_json(std::string(100000, '['), "deep"), InputError);
  CHECK_THROWS_AS(parse_json("1e999", "huge"), InputError);
}

TEST_CASE("text that is cut inside a character still gives valid JSON") {
  CHECK(parse_json(to_text("a\xF0\x9F"), "text") == "a\xEF\xBF\xBD");
}
