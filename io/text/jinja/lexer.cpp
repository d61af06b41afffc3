#include <algorithm>
#include <charconv>
#include <optional>

#include <troupe/io/text/jinja/lexer.hpp>
#include <troupe/io/text/jinja/strings.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::jinja {
namespace {

constexpr std::size_t npos = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) { return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

class Lexer {
 public:
  explicit Lexer(std::string_view text) : rest_(text) {}

  int line() const { return line_; }

  std::vector<Token> run() {
    while (!rest_.empty()) {
      std::size_t at = rest_.find('{');
      while (at != npos && peek(at + 1) != '{' && peek(at + 1) != '%' && peek(at + 1) != '#')
        at = rest_.find('{', at + 1);
      take_text(std::min(at, rest_.size()));
      if (at != npos) take_tag();
    }
    emit(Token::Kind::end, "");
    return std::move(tokens_);
  }

 private:
  char peek(std::size_t offset = 0) const { return offset < rest_.size() ? rest_[offset] : '\0'; }
  void emit(Token::Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }

  std::string_view advance(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::size_t after_spaces(std::size_t offset) const {
    return rest_.size() - strip(rest_.substr(offset), Side::start).size();
  }

  /// Returns the offset past the `{%` or its like at `offset`, with any sign.
  std::size_t after_opening(std::size_t offset) const {
    return offset + (peek(offset + 2) == '-' || peek(offset + 2) == '+' ? 3 : 2);
  }

  /// Takes the text before a tag or the end, less the white space that the tag strips.
  void take_text(std::size_t size) {
    std::string_view text = rest_.substr(0, size);
    if (peek(size + 2) == '-') {
      text = strip(text, Side::end);
    } else if (size < rest_.size() && peek(size + 1) != '{' && peek(size + 2) != '+') {
      const std::size_t line_start = text.rfind('\n') + 1;
      const bool starts_line = line_start > 0 || at_line_start_;
      if (starts_line && strip(text.substr(line_start), Side::end).empty()) text = text.substr(0, line_start);
    }
    if (!text.empty()) emit(Token::Kind::text, text);
    advance(size);
  }

  /// Takes `closing` with its sign and the white space that it strips, if it comes next.
  bool take_closing(std::string_view closing) {
    const bool is_block = closing != "}}";
    const char sign = peek() == '-' || (is_block && peek() == '+') ? peek() : '\0';
    const std::size_t size = sign == '\0' ? 2 : 3;
    if (!rest_.substr(size - 2).starts_with(closing)) return false;
    advance(sign == '-' ? after_spaces(size) : size);
    if (sign == '\0' && is_block && peek() == '\n') advance(1);
    return true;
  }

  /// If `{% word %}` stands at `offset`, returns the offset of its closing.
  std::optional<std::size_t> find_bare_tag(std::size_t offset, std::string_view word) const {
    const std::size_t start = after_spaces(after_opening(offset));
    if (!rest_.substr(start).starts_with(word)) return std::nullopt;
    const std::size_t end = after_spaces(start + word.size());
    const bool closes = rest_.substr(end + (peek(end) == '-' || peek(end) == '+' ? 1 : 0)).starts_with("%}");
    return closes ? std::optional(end) : std::nullopt;
  }

  void take_tag() {
    if (peek(1) == '#') return take_comment();
    if (peek(1) == '{') return take_code("{{", "}}");
    if (const auto closing = find_bare_tag(0, "raw")) return take_raw(*closing);
    take_code("{%", "%}");
  }

  void take_comment() {
    advance(after_opening(0));
    const std::size_t end = rest_.find("#}");
    if (end == npos) throw Fault("a comment is not closed");
    advance(end > 0 && (peek(end - 1) == '-' || peek(end - 1) == '+') ? end - 1 : end);
    take_closing("#}");
  }

  void take_raw(std::size_t closing) {
    // Jinja keeps the newline after this one tag.
    advance(peek(closing) == '-' ? after_spaces(closing + 3) : rest_.find('}', closing) + 1);
    for (std::size_t at = rest_.find("{%"); at != npos; at = rest_.find("{%", at + 1)) {
      if (const auto end = find_bare_tag(at, "endraw")) {
        take_text(at);
        advance(*end - at);
        take_closing("%}");
        return;
      }
    }
    throw Fault("'raw' has no 'endraw'");
  }

  void take_code(std::string_view opening, std::string_view closing) {
    emit(Token::Kind::symbol, opening);
    advance(after_opening(0));
    int open_braces = 0;
    while (true) {
      advance(after_spaces(0));
      const int line = line_;
      if (open_braces == 0 && take_closing(closing)) {
        tokens_.push_back({Token::Kind::symbol, std::string(closing), line});
        return;
      }
      if (rest_.empty()) throw Fault("'{}' is missing", closing);
      open_braces = std::max(0, open_braces + (peek() == '{' ? 1 : peek() == '}' ? -1 : 0));
      take_token();
    }
  }

  void take_token() {
    if (peek() == '"' || peek() == '\'') return take_string();
    if (is_digit(peek())) return take_number();
    if (is_name_part(peek())) return take_name();
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (rest_.starts_with(pair)) return emit(Token::Kind::symbol, advance(2));
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(peek()) == npos) {
      throw Fault("unexpected '{}'", rest_.substr(0, first_char(rest_).size));
    }
    emit(Token::Kind::symbol, advance(1));
  }

  void take_name() {
    const std::string_view name = advance(std::ranges::find_if_not(rest_, is_name_part) - rest_.begin());
    if (name.size() > max_name_bytes) throw Fault("a name has over {} characters", max_name_bytes);
    emit(Token::Kind::name, name);
  }

  void take_number() {
    const auto after_digits = [&](std::size_t at) {
      while (is_digit(peek(at)) || (peek(at) == '_' && is_digit(peek(at + 1)))) ++at;
      return at;
    };
    const std::size_t whole = after_digits(0);
    std::size_t end = whole;
    if (tokens_.back().text != ".") {  // `a.0.1` is two lookups.
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = after_digits(end + 1);
      const std::size_t exponent = end + (peek(end + 1) == '+' || peek(end + 1) == '-' ? 2 : 1);
      if ((peek(end) == 'e' || peek(end) == 'E') && is_digit(peek(exponent))) end = after_digits(exponent);
    }
    emit(end == whole ? Token::Kind::integer : Token::Kind::floating, replace(advance(end), "_", "", -1));
  }

  void take_string() {
    const char quote = advance(1).front();
    std::string text;
    while (peek() != quote) {
      if (rest_.size() < 2) throw Fault("a string is not closed");
      const char next = advance(1).front();
      if (next == '\\') {
        take_escape(text);
      } else {
        text += next;
      }
    }
    advance(1);
    emit(Token::Kind::string, text);
  }

  void take_escape(std::string& text) {
    constexpr std::string_view letters = "abfnrtv\\'\"";
    constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
    const char letter = peek();
    if (const std::size_t index = letters.find(letter); index != npos) {
      text += meanings[index];
      advance(1);
    } else if (letter == '\n') {
      advance(1);
    } else if (letter == 'x' || letter == 'u' || letter == 'U') {
      advance(1);
      append_utf8(text, take_code_point(16, letter == 'x' ? 2 : letter == 'u' ? 4 : 8));
    } else if (letter >= '0' && letter <= '7') {
      append_utf8(text, take_code_point(8, 3));
    } else if (letter == 'N') {
      throw Fault("the escape \\N is not supported");
    } else {
      text += '\\';
    }
  }

  char32_t take_code_point(int base, std::size_t digits) {
    std::uint32_t code = 0;
    const std::string_view text = rest_.substr(0, digits);
    const char* end = std::from_chars(text.data(), text.data() + text.size(), code, base).ptr;
    const bool cut = advance(end - rest_.data()).size() < digits && base == 16;
    if (cut || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) throw Fault("an escape names no character");
    return code;
  }

  std::string_view rest_;
  std::vector<Token> tokens_;
  int line_ = 1;
  bool at_line_start_ = true;
};

}  // namespace

std::vector<Token> tokenize(std::string_view text, std::string_view source) {
  if (text.size() > max_template_bytes) {
    throw InputError("{} is larger than {} MiB. Check that it is a template", source, max_template_bytes >> 20);
  }
  if (!is_valid_utf8(text)) throw InputError("{} is not valid UTF-8. Save it as UTF-8", source);
  std::string normal;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (!text.substr(i).starts_with("\r\n")) normal += text[i] == '\r' ? '\n' : text[i];
  }
  if (normal.ends_with('\n')) normal.pop_back();
  Lexer lexer(normal);
  try {
    return lexer.run();
  } catch (const Fault& fault) {
    fail_syntax(source, lexer.line(), fault.what());
  }
}

void fail_syntax(std::string_view source, int line, std::string_view problem) {
  throw InputError("{}, line {}: {}. Mend or simplify the template", source, line, printable(problem));
}

}  // namespace troupe::jinja
