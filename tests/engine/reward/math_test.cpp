#include <random>

#include <fmt/format.h>

#include "support/files.hpp"
#include <troupe/engine/reward/math.hpp>
#include <troupe/io/formats/jsonl.hpp>

using namespace troupe;

namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

bool is_right(std::string_view text, std::string_view answer) {
  const auto given = marked_answer(text);
  return given && same_answer(*given, wanted_answer(answer));
}

}  // namespace

TEST_CASE("math accepts the marked answer in its usual spellings") {
  for (const auto& [text, answer] : Pairs{{R"(so \boxed{3}, no: $\boxed{\frac{1}{2}}$.)", "0.5"},
                                          {"3 + 4 = 7\n#### 1,234", "It is 1234.\n#### 1234"},
                                          {"#### Step 1\nAdd 3.\n**Answer:** -7.", "\u22127"},
                                          {"**Final Answer**:\n\n\\[\n12\n\\]", "12.0"},
                                          {"ANSWER: She makes **$18** every day. That is 2 more.", "18"},
                                          {R"(The answer is \( x = -\dfrac34 \))", "-3/4"},
                                          {R"(\boxed{1{,}000\text{ m}})", "1e3"},
                                          {R"(\boxed{10,\!000})", R"(1 \times 10^{4})"},
                                          {R"(\boxed{-1\frac{1}{2}})", "-1 1/2"},
                                          {R"($\boxed 5$)", "+005"},
                                          {R"(\boxed{90^\circ})", "90 degrees"},
                                          {R"(\boxed{\$2.50})", "5/2"},
                                          {R"(\boxed{\left( 3, \frac{\pi}{2} \right)})", R"((3,\frac{\pi}2))"},
                                          {R"(\boxed{\{1, 2\}})", R"(\{1,2\})"},
                                          {R"(\boxed{\text{(B)}})", "B"},
                                          {R"(\boxed{(2,3.5)})", R"((2,\frac{7}{2}))"},
                                          {R"(\boxed{48\text{ cm}^2})", "48 square centimetres"},
                                          {R"(\boxed{48})", R"(48 \mbox{ inches}^2)"},
                                          {R"(\boxed{60\textnormal{ miles}})", "60"},
                                          {R"(\boxed{21500})", R"(21,\! 500)"},
                                          {R"(\boxed{\pi/2})", R"(\frac{\pi}{2})"},
                                          {R"(\boxed{\frac{-\sqrt{3}}{2}})", R"(-\frac{\sqrt3}{2})"},
                                          {R"(\boxed{x\leq 2})", R"(x\le 2)"},
                                          {R"(\boxed{[1,4]})", R"(x \in [1,4])"},
                                          {R"(\boxed{\{2,1\}})", R"(\{1,2\})"},
                                          {"<answer>42</answer>", R"(["42"])"},
                                          {"#### 42\n\n#### Step 2: check\nFine.", "42"},
                                          {"#### Yes", "yes"},
                                          {R"(\boxed{18 \text{ dollars per day}})", R"(\$18)"},
                                          {"The answer is 5 cm long.", "5 cm"},
                                          {R"(\boxed{5 km/hr})", "5 kilometres per hour"},
                                          {"Answer: 20 per cent", R"(20\%)"},
                                          {"#### She makes 18 every day.", "$18"},
                                          {"Answer: $18", "18 dollars"},
                                          {"Answer: Yes", R"(\text{yes})"},
                                          {R"(<think>\boxed{1}</think> Answer: 2)", "2"},
                                          {"#### 98,765,432,109,876,543,210", "197530864219753086420/2"}}) {
    CAPTURE(text, answer);
    CHECK(is_right(text, answer));
  }
}

TEST_CASE("math gives nothing for a guess, a near miss or no mark") {
  for (const auto& [text, answer] : Pairs{{"7", "7"},
                                          {R"(\boxed{7)", "7"},
                                          {R"(\boxed{})", ""},
                                          {R"(\boxed{7} or \boxed{8})", "7"},
                                          {"Answer: 7 or 8", "7"},
                                          {R"(\boxed{x=5})", "y=5"},
                                          {R"(\boxed{5\% \text{ decrease}})", R"(5\% \text{ increase})"},
                                          {R"(\boxed{\$5 \text{ per hour}})", R"(\$5 \text{ per day})"},
                                          {R"(\boxed{5 \text{ millions}})", "5"},
                                          {R"(\boxed{2 xy})", "2"},
                                          {"The answer is below 18.", "18"},
                                          {R"(\boxed{5\text{ m}})", R"(5\text{ cm})"},
                                          {R"(\boxed{5\%})", R"(\$5)"},
                                          {R"(\boxed{5 cm^2})", "5 cm"},
                                          {R"(\boxed{(1,2)})", "(2,1)"},
                                          {R"(\boxed{(1,2)})", "[1,2]"},
                                          {R"(\boxed{(1,000)})", "(1,0)"},
                                          {R"(\boxed{\{1,1,2\}})", R"(\{1,2,2\})"},
                                          {R"(\boxed{\frac{-x+1}{2}})", R"(-\frac{x+1}{2})"},
                                          {R"(\boxed{x+1/2})", R"(\frac{x+1}{2})"},
                                          {R"(\boxed{1/2x})", R"(\frac{1}{2x})"},
                                          {R"(<think>\boxed{7})", "7"},
                                          {R"(\boxed{7} <answer>8</answer>)", "7"},
                                          {R"(\boxed{7})", R"(["7", "8"])"},
                                          {"Answer: 7, 8", "8"},
                                          {"Answer: 1 2", "12"},
                                          {"Answer: not 7", "7"},
                                          {"The answer isn't 7", "7"},
                                          {"Answer: 7 million", "7"},
                                          {"#### -7", "7"},
                                          {"#### 1,23", "123"},
                                          {"#### 0,125", "125"},
                                          {"#### 2 -1/2", "2.5"},
                                          {R"(\boxed{2 x})", "2"},
                                          {R"(\boxed{2\pi})", "2"},
                                          {R"(\boxed{2**3})", "23"},
                                          {R"(\boxed{0.333})", "1/3"},
                                          {R"(\boxed{0/0})", "5"},
                                          {R"(\boxed{\frac{1}{23}})", R"(\frac{12}{3})"},
                                          {"#### 1e999999999999", "1"},
                                          {"#### 98765432109876543211", "98765432109876543210"}}) {
    CAPTURE(text, answer);
    CHECK_FALSE(is_right(text, answer));
  }
}

TEST_CASE("math compares fractions as integer arithmetic does") {
  std::mt19937 random(7);
  const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
  const auto spelled = [&](std::int64_t above, std::int64_t under) {
    const char* sign = above < 0 ? "-" : "";
    const std::int64_t size = std::abs(above), form = below(5);
    if (form == 0 && 1000 % under == 0)
      return fmt::format("{}{}.{:03}", sign, size / under, size % under * 1000 / under);
    if (form == 1 && size % under != 0) return fmt::format("{}{} {}/{}", sign, size / under, size % under, under);
    if (form == 2) return fmt::format(R"({}\frac{{{}}}{{{}}})", sign, size, under);
    return form == 3 ? fmt::format(R"(\dfrac{{{}}}{{{}}})", -above, -under) : fmt::format("{} / {}", above, under);
  };
  int equal = 0;
  for (int i = 0; i < 5000; ++i) {
    const std::int64_t a = below(4001) - 2000, b = 1 + below(40), factor = 1 + below(25);
    const std::int64_t c = a * factor + below(3) - 1, d = b * factor;
    const std::string first = spelled(a, b), second = spelled(c, d);
    CAPTURE(first, second);
    REQUIRE(same_answer(first, second) == (a * d == c * b));
    equal += a * d == c * b ? 1 : 0;
  }
  CHECK(equal > 1000);
}

TEST_CASE("math reads every answer of GSM8K") {
  int rows = 0;
  read_jsonl(test::shared_file("gsm8k/test.jsonl"), [&](const JsonRow& row) {
    const std::string answer = row.value.at("answer");
    std::string digits = answer.substr(answer.rfind(' '));
    std::erase(digits, ',');
    CAPTURE(answer);
    REQUIRE(is_right(fmt::format(R"(\boxed{{{}}})", std::stoll(digits)), answer));
    REQUIRE_FALSE(is_right(fmt::format("#### {}", std::stoll(digits) + 1), answer));
    ++rows;
  });
  CHECK(rows > 0);
}
