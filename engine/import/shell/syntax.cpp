#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include <troupe/engine/import/shell/syntax.hpp>
#include <troupe/io/error.hpp>

namespace troupe::shell {
namespace {

using Kind = Command::Kind;
constexpr std::string_view word_ends = " \t\n;&|()<>";
constexpr int max_depth = 100;
constexpr std::size_t max_index_bytes = 100;

bool is_name_character(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

void add_text(Word& word, std::string_view text, bool is_quoted) {
  if (word.empty() || word.back().kind != Piece::Kind::text || word.back().is_quoted != is_quoted)
    word.push_back({.is_quoted = is_quoted});
  word.back().text += text;
}

class Parser {
 public:
  Parser(std::string_view text, std::string_view source) : rest_(text), source_(source) {}

  Command whole() {
    Command all = sequence();
    if (!rest_.empty()) refuse("a command");
    return all;
  }

 private:
  /// Bounds the recursion while it lives.
  struct Level {
    explicit Level(Parser& parser) : depth(parser.depth_) {
      if (++depth > max_depth) parser.refuse(fmt::format("at most {} levels of nesting", max_depth));
    }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --depth; }

    int& depth;
  };

  [[noreturn]] void refuse(std::string_view expected) const {
    throw InputError("{}, line {}: expected {}, but found {}", source_, line_, expected,
                     rest_.empty() ? "the end" : fmt::format("{:?}", rest_.substr(0, 20)));
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += std::ranges::count(taken, '\n');
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  void expect(std::string_view text) {
    if (!accept(text)) refuse(text);
  }

  bool is_at(std::string_view characters) const {
    return !rest_.empty() && characters.find(rest_[0]) != std::string_view::npos;
  }
  bool is_at_keyword(std::string_view keyword) const {
    const std::string_view start = rest_.substr(0, keyword.size() + 1);
    return start.substr(0, start.find_first_of(word_ends)) == keyword;
  }
  bool accept_keyword(std::string_view keyword) { return is_at_keyword(keyword) && accept(keyword); }
  std::size_t name_length() const { return std::ranges::find_if_not(rest_, is_name_character) - rest_.begin(); }

  void skip_blanks() {
    while (accept(" ") || accept("\t") || accept("\\\n")) {
    }
    if (is_at("#")) take(rest_.find('\n'));
  }

  /// Skips line ends too, and the here-documents that follow them.
  void skip_lines() {
    for (skip_blanks(); accept("\n"); skip_blanks()) {
      for (const std::string& end : std::exchange(document_ends_, {})) {
        for (std::string_view line; !rest_.empty() && line != end; accept("\n")) {
          line = take(rest_.find('\n'));
          line.remove_prefix(std::min(line.size(), line.find_first_not_of('\t')));
        }
      }
    }
  }

  Command sequence() {
    Command all{Kind::sequence, line_};
    const auto is_at_end = [&] {
      return rest_.empty() || is_at(")") || rest_.starts_with(";;") || (in_backticks_ && is_at("`")) ||
             std::ranges::any_of(std::array{"then", "elif", "else", "fi", "do", "done", "esac", "}"},
                                 [&](const char* keyword) { return is_at_keyword(keyword); });
    };
    for (skip_lines(); !is_at_end(); skip_lines()) {
      all.parts.push_back(and_or(pipeline()));
      if (!rest_.starts_with(";;") && is_at(";&")) take(1);
    }
    return all;
  }

  Command sequence_until(std::string_view end) {
    Command all = sequence();
    expect(end);
    return all;
  }

  Command and_or(Command left) {
    const Level level(*this);
    const bool is_and = accept("&&");
    if (!is_and && !accept("||")) return left;
    skip_lines();
    Command joined{is_and ? Kind::both : Kind::either, line_};
    joined.parts.push_back(std::move(left));
    joined.parts.push_back(pipeline());
    return and_or(std::move(joined));
  }

  Command pipeline() {
    const Level level(*this);
    Command all{accept_keyword("!") ? Kind::negation : Kind::pipeline, line_};
    skip_blanks();
    all.parts.push_back(all.kind == Kind::negation ? pipeline() : command());
    while (!rest_.starts_with("||") && (accept("|&") || accept("|"))) {
      skip_lines();
      all.parts.push_back(command());
    }
    if (all.kind == Kind::pipeline && all.parts.size() == 1) return std::move(all.parts[0]);
    return all;
  }

  Command command() {
    const Level level(*this);
    Command found = bare_command();
    for (skip_blanks(); redirection(found); skip_blanks()) {
    }
    return found;
  }

  Command bare_command() {
    if (accept_keyword("if")) return choice();
    if (accept_keyword("case")) return cases();
    if (accept_keyword("for")) return each();
    if (accept_keyword("[[")) return test();
    if (accept_keyword("{")) return sequence_until("}");
    Command found{.line = line_};
    if (accept_keyword("while")) {
      found.kind = Kind::loop;
      found.parts.push_back(sequence_until("do"));
      found.parts.push_back(sequence_until("done"));
    } else if (accept("((")) {
      found.kind = Kind::arithmetic;
      found.words.push_back(expression());
    } else if (accept("(")) {
      found.kind = Kind::subshell;
      found.parts.push_back(sequence_until(")"));
    } else {
      fill_simple(found);
    }
    return found;
  }

  Command choice() {
    const Level level(*this);
    Command found{Kind::choice, line_};
    found.parts.push_back(sequence_until("then"));
    found.parts.push_back(sequence());
    if (accept("elif")) {
      found.parts.push_back(choice());
    } else {
      accept("else");
      found.parts.push_back(sequence_until("fi"));
    }
    return found;
  }

  Command cases() {
    Command found{Kind::cases, line_};
    found.words.push_back(next_word());
    skip_lines();
    expect("in");
    for (skip_lines(); !accept_keyword("esac"); skip_lines()) {
      std::vector<Word> patterns;
      accept("(");
      do {
        patterns.push_back(next_word());
      } while (accept("|"));
      expect(")");
      found.parts.emplace_back(sequence()).words = std::move(patterns);
      accept(";;");
    }
    return found;
  }

  Command each() {
    Command found{Kind::each, line_};
    found.words.push_back(next_word());
    if (accept_keyword("in")) {
      for (skip_blanks(); !is_at(";\n");) found.words.push_back(next_word());
    } else {
      found.words.push_back({{Piece::Kind::variable, true, "@"}});
    }
    accept(";");
    skip_lines();
    expect("do");
    found.parts.push_back(sequence_until("done"));
    return found;
  }

  Command test() {
    Command found{Kind::test, line_};
    for (skip_lines(); !accept_keyword("]]"); skip_lines()) {
      const bool is_pair = rest_.starts_with("&&") || rest_.starts_with("||");
      found.words.push_back(is_at("&|()<>") ? Word{{.text = std::string(take(is_pair ? 2 : 1))}} : next_word());
    }
    return found;
  }

  /// Reads a command with its assignments and redirections, or the definition of a function.
  void fill_simple(Command& found) {
    const bool defines = accept_keyword("function");
    found.is_local = is_at_keyword("local") || is_at_keyword("declare");
    const bool declares = std::ranges::any_of(std::array{"export", "local", "declare", "readonly"},
                                              [&](const char* keyword) { return accept_keyword(keyword); });
    const std::size_t length = rest_.size();
    for (skip_blanks(); !rest_.empty() && !(in_backticks_ && is_at("`")); skip_blanks()) {
      if (redirection(found) || ((declares || found.words.empty()) && assignment(found))) continue;
      if (is_at("\n;&|()") || (defines && !found.words.empty())) break;
      found.words.push_back(next_word());
    }
    if (declares && !found.is_local) found.words.clear();
    if (rest_.size() == length && !declares) refuse("a command");
    if (declares || found.words.size() != 1 || !(accept("()") || defines)) return;
    skip_lines();
    found.kind = Kind::function;
    found.parts.push_back(command());
  }

  bool assignment(Command& owner) {
    const std::size_t length = name_length();
    // An array of which one element is set counts as unknown.
    if (const std::string_view start = rest_.substr(length, max_index_bytes);
        length > 0 && start.starts_with('[') && start.find("]=") < start.find_first_of(" \n")) {
      owner.assignments.push_back({std::string(take(length)), false, false, {{{Piece::Kind::variable, true, "?"}}}});
      next_word();
      return true;
    }
    if (length == 0 || !(rest_.substr(length).starts_with('=') || rest_.substr(length).starts_with("+="))) return false;
    Assignment& found = owner.assignments.emplace_back(Assignment{std::string(take(length)), accept("+")});
    expect("=");
    found.is_array = accept("(");
    if (found.is_array) {
      for (skip_lines(); !accept(")"); skip_lines()) found.values.push_back(next_word());
    } else {
      found.values.push_back(word(word_ends, false));
    }
    return true;
  }

  bool redirection(Command& owner) {
    const std::string_view after_number = rest_.substr(is_at("0123456789&") ? 1 : 0);
    if (!after_number.starts_with('<') && !after_number.starts_with('>')) return false;
    owner.redirects_output = owner.redirects_output || (after_number.starts_with('>') && is_at(">1&"));
    rest_ = after_number;
    const std::string_view operation = take(rest_.find_first_not_of("<>&|-"));
    skip_blanks();
    if (accept("(") || accept(">(") || accept("<(")) {
      sequence_until(")");
    } else if (operation == "<<" || operation == "<<-") {
      document_ends_.push_back(next_word().front().text);
    } else if (!operation.ends_with('-')) {
      next_word();
    }
    return true;
  }

  /// Reads a word that is not empty, with the blanks around it.
  Word next_word() {
    skip_blanks();
    Word found = word(word_ends, false);
    if (found.empty()) refuse("a word");
    skip_blanks();
    return found;
  }

  /// Reads up to one of the characters of `ends`.
  Word word(std::string_view ends, bool is_quoted) {
    const Level level(*this);
    Word found;
    while (!rest_.empty() && !is_at(ends) && !(in_backticks_ && is_at("`"))) {
      if (accept("\\\n")) continue;
      if (accept("\\")) {
        add_text(found, !is_quoted || is_at("$`\"\\") ? take(1) : "\\", true);
      } else if (!is_quoted && accept("'")) {
        add_text(found, take(rest_.find('\'')), true);
        expect("'");
      } else if (accept("\"")) {
        Word inner = word("\"", true);
        if (inner.empty()) add_text(found, "", true);
        std::ranges::move(inner, std::back_inserter(found));
        expect("\"");
      } else if (is_at("$`")) {
        found.push_back(substitution(is_quoted));
      } else {
        add_text(found, take(1), is_quoted);
      }
    }
    return found;
  }

  Piece substitution(bool is_quoted) {
    Piece found{Piece::Kind::variable, is_quoted};
    if (accept("$((")) {
      found.kind = Piece::Kind::arithmetic;
      found.operand = expression();
    } else if (const bool is_backtick = accept("`"); is_backtick || accept("$(")) {
      const bool was_in_backticks = std::exchange(in_backticks_, is_backtick);
      found.kind = Piece::Kind::output;
      found.commands.push_back(sequence_until(is_backtick ? "`" : ")"));
      in_backticks_ = was_in_backticks;
    } else if (accept("${")) {
      if (is_at("#!") && !rest_.substr(1).starts_with('}')) found.operation = take(1) == "#" ? "length" : "indirect";
      found.text = take(is_at("@*#?$!") ? 1 : name_length());
      if (accept("[")) {
        found.index = take(rest_.find(']'));
        expect("]");
      }
      for (const char* operation : {":-", ":=", ":+", ":?", "##", "%%", "-", "=", "+", "?", "#", "%"}) {
        if (found.operation.empty() && accept(operation)) found.operation = operation;
      }
      // A pattern keeps its meaning inside quotes.
      found.operand = word("}", is_quoted && found.operation.find_first_of("#%") == std::string::npos);
      expect("}");
    } else {
      expect("$");
      found.text = take(is_at("@*#?$!0123456789") ? 1 : name_length());
      // $'...' has escapes that are not read, and so is unknown.
      if (found.text.empty() && !is_quoted && is_at("'")) found.operation = "escapes";
      if (found.text.empty() && found.operation.empty()) return {.is_quoted = is_quoted, .text = "$"};
    }
    return found;
  }

  /// Reads up to and past the `))` that ends some arithmetic.
  Word expression() {
    Word found;
    for (int open = 0;; open += is_at("(") ? 1 : -1, add_text(found, take(1), true)) {
      std::ranges::move(word("()", true), std::back_inserter(found));
      if (open == 0 && accept("))")) return found;
      if (rest_.empty() || (open == 0 && is_at(")"))) refuse("))");
    }
  }

  std::string_view rest_, source_;
  std::size_t line_ = 1;
  int depth_ = 0;
  bool in_backticks_ = false;
  std::vector<std::string> document_ends_;
};

}  // namespace

Command parse(std::string_view text, std::string_view source) { return Parser(text, source).whole(); }

}  // namespace troupe::shell
