#pragma once

#include <initializer_list>

#include <troupe/io/text/jinja/lexer.hpp>
#include <troupe/io/text/jinja/syntax.hpp>

namespace troupe::jinja {

/// Reads tokens and the expressions that they form. Throws Fault at `line()`.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  int line() const { return peek().line; }
  const Token& peek(std::size_t ahead = 0) const;
  const Token& advance();
  /// Whether a token is this symbol or name.
  bool at(std::string_view text, std::size_t ahead = 0) const;
  bool take(std::string_view text);
  void expect(std::string_view text);
  std::string expect_name();
  [[noreturn]] void fail_expected(std::string_view what) const;

  Expression expression();
  /// Reads one expression, or a tuple without brackets. In `for` and `if`, a trailing `if` is not part of it.
  Expression expression_or_tuple(bool allow_conditional = true);
  /// Reads what `for`, `set` and `with` assign to.
  Expression target();
  /// Reads the filters, if any, that apply to a block's text. A `filter` block has no `|` before its first.
  Expression block_filters(bool starts_with_name);

  /// This counts the open `if` blocks. As in Jinja, an unknown filter or test inside one fails only when that branch
  /// runs.
  int open_branches = 0;

 private:
  using Kind = Expression::Kind;
  using Level = Expression (ExpressionParser::*)();

  template <class... Operands>
  Expression node(Kind kind, Operands... operands) const;
  Expression literal(Value value) const;
  Expression chain(Kind kind, std::initializer_list<std::string_view> operators, Level operand);
  Expression tuple_of(Level item);

  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression sum();
  Expression concatenation();
  Expression product();
  Expression power();
  Expression filtered();
  Expression signed_value();
  Expression postfix(Expression owner);
  Expression subscript(Expression owner);
  Expression primary();
  Expression bracketed();
  Expression single_target();
  Expression builtin(Expression subject, std::string_view what, Builtin (*find)(std::string_view));
  Expression filter(Expression subject);
  Expression test(Expression subject);
  void add_arguments(Expression& call);

  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace troupe::jinja
