#include <random>

#include <catch2/catch_test_macros.hpp>

#include <troupe/io/text/utf8.hpp>

using namespace troupe;

TEST_CASE("each broken UTF-8 sequence becomes one replacement character") {
  CHECK(to_valid_utf8("aé€🦙") == "aé€🦙");
  CHECK(to_valid_utf8("a\xF0\x9F\xA6") == "a\uFFFD");
  CHECK(to_valid_utf8("\xF0\x9F!") == "\uFFFD!");
  CHECK(to_valid_utf8("\xC0\x80") == "\uFFFD\uFFFD");
  CHECK(to_valid_utf8("\xE0\x9F\x80") == "\uFFFD\uFFFD\uFFFD");
  CHECK(to_valid_utf8("\xED\xA0\x80") == "\uFFFD\uFFFD\uFFFD");
  CHECK(to_valid_utf8("\xF4\x90\x80\x80") == "\uFFFD\uFFFD\uFFFD\uFFFD");
}

TEST_CASE("every character reads back from either end") {
  int wrong = 0;
  for (char32_t code = 0; code <= 0x10FFFF; ++code) {
    std::string text;
    append_utf8(text, code);
    const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    const bool round_trips = is_valid_utf8(text) && first_char(text).code == code && last_char(text).code == code;
    if (round_trips == surrogate) ++wrong;
  }
  CHECK(wrong == 0);
}

TEST_CASE("printable text cannot steer a terminal") {
  CHECK(printable("a\tb\r\n") == R"(a\tb\r\n)");
  CHECK(printable("\x1B[2J\x7F\u009B\xFF") == R"(\x1b[2J\x7f\u009b\xff)");
  CHECK(printable("\xE2\x80\xAE\xE2\x80\xAC\u2028") == R"(\u202e\u202c\u2028)");
  CHECK(printable("日本 🦙 \\boxed{1}") == "日本 🦙 \\boxed{1}");
}

TEST_CASE("trimming removes Unicode white space only") {
  CHECK(trim("\u3000\n a b\u00A0\t") == "a b");
  CHECK(trim(" \n").empty());
  CHECK(trim("\u200Bà") == "\u200Bà");
  CHECK(trim(" \xA0 ") == "\xA0");
}

TEST_CASE("random bytes give valid and stable text") {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string bytes(random() % 12, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    const std::string valid = to_valid_utf8(bytes);
    REQUIRE(is_valid_utf8(valid));
    REQUIRE((valid == bytes) == is_valid_utf8(bytes));
    REQUIRE(is_valid_utf8(printable(bytes)));
    REQUIRE(printable(printable(bytes)) == printable(bytes));
    REQUIRE(to_valid_utf8(trim(bytes)) == trim(valid));
  }
}
