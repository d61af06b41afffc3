#include <algorithm>

#include <troupe/io/text/jinja/expression_parser.hpp>
#include <troupe/io/text/jinja/parser.hpp>

namespace troupe::jinja {
namespace {

class Parser {
 public:
  explicit Parser(ExpressionParser& input) : input_(input) {}

  /// Reads statements up to a tag that starts with one of `ends`, and stops before that word.
  Block block(std::initializer_list<std::string_view> ends) {
    const Nested nested(depth_, max_nesting);
    Block statements;
    while (input_.peek().kind != Token::Kind::end) {
      Statement statement{.line = input_.line()};
      if (input_.take("{%")) {
        if (std::ranges::any_of(ends, [&](std::string_view end) { return input_.at(end); })) return statements;
        read_tag(statement);
        input_.expect("%}");
      } else if (input_.take("{{")) {
        statement.expressions.push_back(input_.expression_or_tuple());
        input_.expect("}}");
      } else {
        statement.expressions.push_back({.line = statement.line, .value = input_.advance().text});
      }
      statements.push_back(std::move(statement));
    }
    if (ends.size() > 0) input_.fail_expected(fmt::format("'{}'", *ends.begin()));
    return statements;
  }

 private:
  using Kind = Statement::Kind;

  /// Reads a tag with its blocks, up to the `%}` of its last part.
  void read_tag(Statement& statement) {
    const std::string tag = input_.expect_name();
    if (tag == "if") return read_branch(statement);
    if (tag == "for") return read_loop(statement);
    if (tag == "set") return read_set(statement);
    if (tag == "macro") return read_macro(statement);
    if (tag == "with") return read_with(statement);
    if (tag == "filter" || tag == "generation") {
      // A generation block only marks the model's own text, which is known here from sampling.
      statement.kind = Kind::filter;
      statement.expressions.push_back(input_.block_filters(tag == "filter"));
      return read_captured_body(statement, "end" + tag);
    }
    if (tag == "break" || tag == "continue") {
      if (open_loops_ == 0) throw Fault("'{}' is outside a loop", tag);
      statement.kind = tag == "break" ? Kind::break_loop : Kind::continue_loop;
      return;
    }
    if (tag.starts_with("end") || tag == "else" || tag == "elif") throw Fault("'{}' matches no open block", tag);
    throw Fault("the tag '{}' is not supported", tag);
  }

  /// Reads one more block of a statement, and returns the word that ended it.
  std::string read_body(Statement& statement, std::initializer_list<std::string_view> ends) {
    input_.take(":");
    input_.expect("%}");
    statement.blocks.push_back(block(ends));
    return input_.expect_name();
  }

  /// Reads a body whose text becomes a value, which `break` and `continue` cannot leave.
  void read_captured_body(Statement& statement, std::string_view end) {
    const int outer_loops = std::exchange(open_loops_, 0);
    read_body(statement, {end});
    open_loops_ = outer_loops;
  }

  void read_branch(Statement& statement) {
    statement.kind = Kind::branch;
    ++input_.open_branches;
    std::string next = "elif";
    while (next == "elif") {
      statement.expressions.push_back(input_.expression_or_tuple(false));
      next = read_body(statement, {"endif", "elif", "else"});
    }
    if (next == "else") read_body(statement, {"endif"});
    --input_.open_branches;
  }

  void read_loop(Statement& statement) {
    statement.kind = Kind::loop;
    statement.expressions.push_back(input_.target());
    input_.expect("in");
    statement.expressions.push_back(input_.expression_or_tuple(false));
    if (input_.take("if")) statement.expressions.push_back(input_.expression());
    if (input_.at("recursive")) throw Fault("a recursive loop is not supported");
    ++open_loops_;
    const std::string next = read_body(statement, {"endfor", "else"});
    --open_loops_;
    if (next == "else") read_body(statement, {"endfor"});
  }

  void read_set(Statement& statement) {
    statement.kind = Kind::assign;
    statement.expressions.push_back(input_.target());
    const bool has_body = !input_.take("=");
    statement.expressions.push_back(has_body ? input_.block_filters(false) : input_.expression_or_tuple());
    if (has_body) read_captured_body(statement, "endset");
  }

  void read_with(Statement& statement) {
    statement.kind = Kind::with;
    while (!input_.at("%}")) {
      if (!statement.expressions.empty()) input_.expect(",");
      statement.expressions.push_back(input_.target());
      input_.expect("=");
      statement.expressions.push_back(input_.expression());
    }
    read_body(statement, {"endwith"});
  }

  void read_macro(Statement& statement) {
    statement.kind = Kind::macro;
    statement.name = input_.expect_name();
    input_.expect("(");
    while (!input_.take(")")) {
      statement.parameters.push_back(input_.expect_name());
      if (input_.take("=")) {
        statement.expressions.push_back(input_.expression());
      } else if (!statement.expressions.empty()) {
        input_.fail_expected("a default, as the parameter before has one");
      }
      if (!input_.at(")")) input_.expect(",");
    }
    read_captured_body(statement, "endmacro");
  }

  ExpressionParser& input_;
  int depth_ = 0;
  int open_loops_ = 0;
};

}  // namespace

Block parse(std::string_view text, std::string_view source) {
  reset_budget();
  ExpressionParser input(tokenize(text, source));
  try {
    return Parser(input).block({});
  } catch (const Fault& fault) {
    fail_syntax(source, input.line(), fault.what());
  }
}

}  // namespace troupe::jinja
