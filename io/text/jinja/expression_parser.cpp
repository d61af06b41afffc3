#include <algorithm>
#include <charconv>

#include <troupe/io/text/jinja/expression_parser.hpp>

namespace troupe::jinja {
namespace {

/// A chain of operators is parsed in a loop, but evaluated and destroyed by recursion.
void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > max_expression_height)
    throw Fault("an expression chains over {} operators", max_expression_height);
  parent.operands.push_back(std::move(operand));
}

template <class Number>
Number parse_number(const std::string& text) {
  Number number{};
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    throw Fault("the number {} does not fit 64 bits", text);
  }
  return number;
}

}  // namespace

const Token& ExpressionParser::peek(std::size_t ahead) const {
  return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::advance() {
  const Token& token = peek();
  ++next_;
  return token;
}

bool ExpressionParser::at(std::string_view text, std::size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::symbol || token.kind == Token::Kind::name) && token.text == text;
}

bool ExpressionParser::take(std::string_view text) {
  const bool found = at(text);
  if (found) advance();
  return found;
}

void ExpressionParser::expect(std::string_view text) {
  if (!take(text)) fail_expected(fmt::format("'{}'", text));
}

std::string ExpressionParser::expect_name() {
  if (peek().kind != Token::Kind::name) fail_expected("a name");
  return advance().text;
}

void ExpressionParser::fail_expected(std::string_view what) const {
  if (peek().kind == Token::Kind::end) throw Fault("expected {}, but the template ends", what);
  throw Fault("expected {}, but found '{:.40}'", what, peek().text);
}

template <class... Operands>
Expression ExpressionParser::node(Kind kind, Operands... operands) const {
  Expression parent{.kind = kind, .line = tokens_[std::min(next_, tokens_.size()) - 1].line};
  (add_operand(parent, std::move(operands)), ...);
  return parent;
}

Expression ExpressionParser::literal(Value value) const {
  Expression result = node(Kind::literal);
  result.value = std::move(value);
  return result;
}

Expression ExpressionParser::chain(Kind kind, std::initializer_list<std::string_view> operators, Level operand) {
  Expression left = (this->*operand)();
  while (std::ranges::any_of(operators, [&](std::string_view name) { return at(name); })) {
    const std::string& name = advance().text;
    left = node(kind, std::move(left));
    left.name = name;
    add_operand(left, (this->*operand)());
  }
  return left;
}

Expression ExpressionParser::tuple_of(Level item) {
  Expression first = (this->*item)();
  if (!at(",")) return first;
  Expression tuple = node(Kind::tuple, std::move(first));
  while (take(",") && !at(")") && !at("}}") && !at("%}") && !at("in")) add_operand(tuple, (this->*item)());
  return tuple;
}

Expression ExpressionParser::expression_or_tuple(bool allow_conditional) {
  return tuple_of(allow_conditional ? &ExpressionParser::expression : &ExpressionParser::disjunction);
}

Expression ExpressionParser::expression() {
  const Nested nested(depth_, max_nesting);
  Expression result = disjunction();
  while (take("if")) {
    result = node(Kind::conditional, std::move(result));
    add_operand(result, disjunction());
    if (take("else")) add_operand(result, expression());
  }
  return result;
}

Expression ExpressionParser::disjunction() { return chain(Kind::disjunction, {"or"}, &ExpressionParser::conjunction); }
Expression ExpressionParser::conjunction() { return chain(Kind::conjunction, {"and"}, &ExpressionParser::negation); }

Expression ExpressionParser::negation() {
  if (!take("not")) return comparison();
  const Nested nested(depth_, max_nesting);
  return node(Kind::negation, negation());
}

Expression ExpressionParser::comparison() {
  const auto at_operator = [&] {
    return at("==") || at("!=") || at("<") || at("<=") || at(">") || at(">=") || at("in") || (at("not") && at("in", 1));
  };
  Expression first = sum();
  if (!at_operator()) return first;
  Expression result = node(Kind::comparison, std::move(first));
  while (at_operator()) {
    result.labels.emplace_back(take("not") ? "not " : "");
    result.labels.back() += advance().text;
    add_operand(result, sum());
  }
  return result;
}

Expression ExpressionParser::sum() { return chain(Kind::binary, {"+", "-"}, &ExpressionParser::concatenation); }
Expression ExpressionParser::concatenation() { return chain(Kind::binary, {"~"}, &ExpressionParser::product); }
Expression ExpressionParser::product() { return chain(Kind::binary, {"*", "/", "//", "%"}, &ExpressionParser::power); }
Expression ExpressionParser::power() { return chain(Kind::binary, {"**"}, &ExpressionParser::filtered); }

Expression ExpressionParser::filtered() {
  Expression result = signed_value();
  while (at("|") || at("is")) result = advance().text == "|" ? filter(std::move(result)) : test(std::move(result));
  return result;
}

Expression ExpressionParser::signed_value() {
  if (!at("-") && !at("+")) return postfix(primary());
  const Nested nested(depth_, max_nesting);
  const std::string& sign = advance().text;
  Expression result = node(Kind::sign, signed_value());
  result.name = sign;
  return result;
}

Expression ExpressionParser::postfix(Expression owner) {
  while (true) {
    if (take("[")) {
      owner = subscript(std::move(owner));
    } else if (take("(")) {
      owner = node(Kind::call, std::move(owner));
      add_arguments(owner);
    } else if (!take(".")) {
      return owner;
    } else if (peek().kind == Token::Kind::integer) {
      owner = node(Kind::item, std::move(owner), primary());
    } else {
      owner = node(Kind::attribute, std::move(owner));
      owner.value = expect_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression owner) {
  const auto bound = [&] { return at(":") || at("]") ? literal({}) : expression(); };
  if (at("]")) fail_expected("a key or a slice");
  Expression result = node(Kind::item, std::move(owner), bound());
  if (take(":")) {
    result.kind = Kind::slice;
    add_operand(result, bound());
    add_operand(result, take(":") ? bound() : literal({}));
  }
  expect("]");
  return result;
}

Expression ExpressionParser::primary() {
  if (peek().kind == Token::Kind::integer) return literal(parse_number<std::int64_t>(advance().text));
  if (peek().kind == Token::Kind::floating) return literal(parse_number<double>(advance().text));
  if (peek().kind == Token::Kind::string) {
    std::string text;
    while (peek().kind == Token::Kind::string) text += advance().text;
    return literal(std::move(text));
  }
  if (peek().kind != Token::Kind::name) return bracketed();
  if (take("true") || take("True")) return literal(true);
  if (take("false") || take("False")) return literal(false);
  if (take("none") || take("None")) return literal({});
  const Token& name = advance();
  return {.kind = Kind::variable, .line = name.line, .name = name.text};
}

Expression ExpressionParser::bracketed() {
  if (take("(")) {
    Expression inner = at(")") ? node(Kind::tuple) : expression_or_tuple();
    expect(")");
    return inner;
  }
  if (!at("[") && !at("{")) fail_expected("an expression");
  const bool is_dict = advance().text == "{";
  const std::string_view closing = is_dict ? "}" : "]";
  Expression result = node(is_dict ? Kind::dict : Kind::list);
  while (!take(closing)) {
    add_operand(result, expression());
    if (is_dict) {
      expect(":");
      add_operand(result, expression());
    }
    if (!at(closing)) expect(",");
  }
  return result;
}

Expression ExpressionParser::target() { return tuple_of(&ExpressionParser::single_target); }

Expression ExpressionParser::single_target() {
  if (take("(")) {
    const Nested nested(depth_, max_nesting);
    Expression inner = target();
    expect(")");
    return inner;
  }
  Expression variable = primary();
  if (variable.kind != Kind::variable) throw Fault("only a name can be assigned to");
  if (!take(".")) return variable;
  Expression attribute = node(Kind::attribute, std::move(variable));
  attribute.value = expect_name();
  return attribute;
}

Expression ExpressionParser::block_filters(bool starts_with_name) {
  Expression result = node(Kind::block_text);
  if (starts_with_name) result = filter(std::move(result));
  while (take("|")) result = filter(std::move(result));
  return result;
}

Expression ExpressionParser::builtin(Expression subject, std::string_view what, Builtin (*find)(std::string_view)) {
  Expression result = node(Kind::builtin, std::move(subject));
  result.name = expect_name();
  result.builtin = find(result.name);
  if (result.builtin == nullptr && open_branches == 0) throw Fault("the {} '{}' is not supported", what, result.name);
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  Expression result = builtin(std::move(subject), "filter", find_filter);
  if (take("(")) add_arguments(result);
  return result;
}

Expression ExpressionParser::test(Expression subject) {
  const bool negated = take("not");
  Expression result = builtin(std::move(subject), "test", find_test);
  const bool ends = peek().kind == Token::Kind::symbol ? !at("[") && !at("{") : at("else") || at("or") || at("and");
  if (take("(")) {
    add_arguments(result);
  } else if (!ends) {
    add_operand(result, postfix(primary()));
  }
  if (negated) return node(Kind::negation, std::move(result));
  return result;
}

void ExpressionParser::add_arguments(Expression& call) {
  while (!take(")")) {
    if (at("*")) throw Fault("unpacking arguments with '*' is not supported");
    if (take("**")) {
      call.labels.emplace_back("**");
    } else if (at("=", 1)) {
      call.labels.push_back(expect_name());
      advance();
    } else if (!call.labels.empty()) {
      fail_expected("an argument with a name");
    }
    add_operand(call, expression());
    if (!at(")")) expect(",");
  }
}

}  // namespace troupe::jinja
