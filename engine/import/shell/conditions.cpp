#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include <fnmatch.h>

#include <troupe/engine/import/shell/conditions.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::shell {
namespace {

using Number = std::optional<std::int64_t>;
constexpr std::size_t max_expression_bytes = 1024, max_test_words = 256;

/// A number that begins with 0 is octal, as in bash.
Number number_of(std::string_view text) {
  text = trim(text);
  std::int64_t number = 0;
  const char* end = std::to_address(text.end());
  const auto [last, error] =
      std::from_chars(std::to_address(text.begin()), end, number, text.starts_with('0') ? 8 : 10);
  return error == std::errc() && last == end ? Number(number) : std::nullopt;
}

Number apply(std::string_view operation, std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  if (operation == "+") return __builtin_add_overflow(a, b, &result) ? Number() : result;
  if (operation == "-") return __builtin_sub_overflow(a, b, &result) ? Number() : result;
  if (operation == "*") return __builtin_mul_overflow(a, b, &result) ? Number() : result;
  if (operation == "/" || operation == "%") {
    if (b == 0 || a == INT64_MIN) return {};
    return operation == "/" ? a / b : a % b;
  }
  if (operation == "**") {
    Number power = b >= 0 && b < 64 ? Number(1) : std::nullopt;
    for (std::int64_t i = 0; power && i < b; ++i) power = apply("*", *power, a);
    return power;
  }
  if (operation == "&&") return a != 0 && b != 0;
  if (operation == "||") return a != 0 || b != 0;
  if (operation == "==" || operation == "-eq") return a == b;
  if (operation == "!=" || operation == "-ne") return a != b;
  if (operation == "<=" || operation == "-le") return a <= b;
  if (operation == ">=" || operation == "-ge") return a >= b;
  if (operation == "<" || operation == "-lt") return a < b;
  if (operation == ">" || operation == "-gt") return a > b;
  return {};
}

struct Calculator {
  std::string_view rest;
  const std::function<std::string(const std::string&)>& variable;

  bool accept(std::string_view text) {
    rest = trim_start(rest);
    if (!rest.starts_with(text)) return false;
    rest.remove_prefix(text.size());
    return true;
  }

  Number conditional() {
    const Number condition = binary(0);
    if (!condition || !accept("?")) return condition;
    const Number first = conditional(), second = accept(":") ? conditional() : std::nullopt;
    return *condition != 0 ? first : second;
  }

  /// Takes only the operations that bind at least this strongly.
  Number binary(int strength) {
    static constexpr auto operations = std::to_array<std::pair<std::string_view, int>>({{"**", 6},
                                                                                        {"*", 5},
                                                                                        {"/", 5},
                                                                                        {"%", 5},
                                                                                        {"+", 4},
                                                                                        {"-", 4},
                                                                                        {"<=", 3},
                                                                                        {">=", 3},
                                                                                        {"<", 3},
                                                                                        {">", 3},
                                                                                        {"==", 2},
                                                                                        {"!=", 2},
                                                                                        {"&&", 1},
                                                                                        {"||", 0}});
    Number left = unary();
    while (left) {
      const auto* next =
          std::ranges::find_if(operations, [&](auto one) { return trim_start(rest).starts_with(one.first); });
      if (next == operations.end() || next->second < strength) break;
      accept(next->first);
      const Number right = binary(next->first == "**" ? next->second : next->second + 1);
      left = right ? apply(next->first, *left, *right) : right;
    }
    return left;
  }

  Number unary() {
    if (accept("(")) {
      const Number inner = conditional();
      return accept(")") ? inner : std::nullopt;
    }
    if (const bool negates = accept("!"); negates || (!rest.starts_with("--") && accept("-"))) {
      const Number operand = unary();
      return operand ? apply(negates ? "==" : "-", 0, *operand) : operand;
    }
    const auto* end = std::ranges::find_if(rest, [](unsigned char c) { return std::isalnum(c) == 0 && c != '_'; });
    const std::string token(rest.begin(), end);
    rest.remove_prefix(token.size());
    if (token.empty() || std::isdigit(static_cast<unsigned char>(token[0])) != 0) return number_of(token);
    const std::string value = variable(token);
    return value.empty() ? 0 : number_of(value);
  }
};

std::optional<bool> decide_one(const std::string& operation, const std::string& operand, const fs::path& folder) {
  if (operation == "-z" || operation == "-n") return operand.empty() == (operation == "-z");
  if (operation != "-e" && operation != "-f" && operation != "-d") return {};
  std::error_code absent;
  const fs::file_status status = fs::status(operand.empty() ? fs::path() : folder / operand, absent);
  if (operation == "-e") return fs::exists(status);
  return operation == "-f" ? fs::is_regular_file(status) : fs::is_directory(status);
}

std::optional<bool> decide_two(const std::string& left, const std::string& operation, const std::string& right,
                               bool has_patterns) {
  if (operation == "=" || operation == "==" || operation == "!=") {
    const bool is_same = left == right || (has_patterns && fnmatch(right.c_str(), left.c_str(), 0) == 0);
    return is_same == (operation != "!=");
  }
  const Number a = number_of(left), b = number_of(right);
  const Number result = a && b && operation.size() == 3 ? apply(operation, *a, *b) : std::nullopt;
  return result ? std::optional(*result != 0) : std::nullopt;
}

}  // namespace

Number compute(std::string_view expression, const std::function<std::string(const std::string&)>& variable) {
  if (expression.size() > max_expression_bytes) return {};
  Calculator calculator{expression, variable};
  const Number result = calculator.conditional();
  return trim(calculator.rest).empty() ? result : std::nullopt;
}

std::optional<bool> decide(std::span<const std::string> words, bool has_patterns, const fs::path& folder) {
  if (words.size() > max_test_words) return {};
  for (const bool is_or : {true, false}) {
    const char* joint = has_patterns ? (is_or ? "||" : "&&") : (is_or ? "-o" : "-a");
    int open = 0;
    for (std::size_t i = 0; i + 1 < words.size(); ++i) {
      open += static_cast<int>(words[i] == "(") - static_cast<int>(words[i] == ")");
      if (open != 0 || i == 0 || words[i] != joint) continue;
      const std::optional<bool> left = decide(words.first(i), has_patterns, folder);
      return left == !is_or ? decide(words.subspan(i + 1), has_patterns, folder) : left;
    }
  }
  if (words.size() < 2) return !words.empty() && !words[0].empty();
  if (words.front() == "(" && words.back() == ")")
    return decide(words.subspan(1, words.size() - 2), has_patterns, folder);
  if (words.front() == "!") {
    const std::optional<bool> inner = decide(words.subspan(1), has_patterns, folder);
    return inner ? std::optional(!*inner) : inner;
  }
  if (words.size() == 2) return decide_one(words[0], words[1], folder);
  return words.size() == 3 ? decide_two(words[0], words[1], words[2], has_patterns) : std::nullopt;
}

}  // namespace troupe::shell
