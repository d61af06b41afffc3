#include <algorithm>
#include <utility>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/text/bpe/added_tokens.hpp>
#include <troupe/io/text/bpe/decoder.hpp>
#include <troupe/io/text/bpe/model.hpp>
#include <troupe/io/text/bpe/normalizer.hpp>
#include <troupe/io/text/bpe/pre_tokenizer.hpp>
#include <troupe/io/text/tokenizer.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

using bpe::Section;

namespace {

// Each sampled token is decoded to this much at most.
constexpr std::size_t max_token_bytes = 16384;
// An added token is tried at each byte of a text, and each of its bytes is a node of a trie.
constexpr std::size_t max_added_token_bytes = 1024, max_added_tokens = 1'000'000, max_added_bytes = 2'000'000;
// Each piece of a template may repeat a long list of ids.
constexpr std::size_t max_template_tokens = 1024;

}  // namespace

/// Text passes through added tokens, the normalizer, normalized added tokens, the pre-tokenizer and the model.
class Tokenizer::Pipeline {
 public:
  Pipeline(bpe::Document& document, const Section& root, const Section& declared)
      : pre_tokenizer_(root["pre_tokenizer"]),
        model_(root["model"], std::move(document.vocabulary), document.merges, pre_tokenizer_.is_byte_level()),
        normalizer_(root["normalizer"]),
        decoder_(root["decoder"], pre_tokenizer_.is_byte_level()) {
    const Section vocabulary = root["model"]["vocab"];
    for (const auto& [token, id] : model_.vocabulary()) define(id, token, vocabulary);
    for (const Section& token : root["added_tokens"].items(max_added_tokens)) add_token(token, true);
    for (const Section& token : declared.items(max_added_tokens)) add_token(token, false);
    add_post_processor(root["post_processor"]);
  }

  std::vector<std::int32_t> encode(std::string_view text, bool add_special_tokens) const {
    std::vector<std::int32_t> ids;
    if (add_special_tokens) ids = prefix_;
    bpe::Model::Scratch scratch;
    Regex::Budget budget(text);
    const auto encode_word = [&](std::string_view word) { model_.encode(word, scratch, ids); };
    const std::string valid = to_valid_utf8(text);
    raw_tokens_.split(valid, ids, [&](std::string_view raw) {
      const std::string normalized = normalizer_.apply(raw);
      normalized_tokens_.split(normalized, ids, [&](std::string_view part) {
        const bool first = raw.data() == valid.data() && part.data() == normalized.data();
        pre_tokenizer_.split(part, first, budget, encode_word);
      });
    });
    if (add_special_tokens) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
    return ids;
  }

  std::string decode(std::span<const std::int32_t> ids, bool skip_special, std::size_t limit) const {
    std::vector<const bpe::Piece*> pieces;
    for (const std::int32_t id : ids) {
      if (!bytes(id).empty() && !(skip_special && is_special(id))) pieces.push_back(&tokens_[id].piece);
    }
    return decoder_.join(pieces, limit);
  }

  std::optional<std::int32_t> find(std::string_view token) const {
    const auto added = added_ids_.find(token);
    return added != added_ids_.end() ? added->second : model_.find(token);
  }

  std::int32_t size() const { return static_cast<std::int32_t>(tokens_.size()); }
  std::string_view bytes(std::int32_t id) const { return has(id) ? tokens_[id].piece.bytes : std::string_view(); }
  bool is_special(std::int32_t id) const { return has(id) && tokens_[id].special; }

 private:
  struct Token {
    bpe::Piece piece;
    bool added = false, special = false;
  };

  bool has(std::int32_t id) const { return id >= 0 && id < size(); }

  void define(std::int32_t id, std::string_view token, const Section& where) {
    if (token.size() > max_token_bytes) where.fail(fmt::format("has a token of over {} bytes", max_token_bytes));
    if (id >= size()) tokens_.resize(static_cast<std::size_t>(id) + 1);
    if (!bytes(id).empty()) where.fail(fmt::format("gives id {} to a second token, '{}'", id, printable(token)));
    tokens_[id].piece = decoder_.piece_of(token);
  }

  /// Adds a token. If the entry has no id, the token keeps the id that it has, or else gets the next.
  void add_token(const Section& entry, bool has_id) {
    const std::string content = entry["content"].text();
    if (content.empty()) return;
    const std::int32_t id = has_id ? entry["id"].id() : find(content).value_or(size());
    if (has(id) && tokens_[id].added && entry["if_new"].flag(false)) return;
    if (const auto known = find(content); !known) {
      define(id, content, entry);
      added_ids_.emplace(content, id);
    } else if (*known != id) {
      entry.fail(fmt::format("gives '{}' id {}, but it already has id {}", printable(content), id, *known));
    }
    tokens_[id].added = true;
    tokens_[id].special = entry["special"].flag(false);
    const bpe::AddedToken token{.id = id,
                                .lstrip = entry["lstrip"].flag(false),
                                .rstrip = entry["rstrip"].flag(false),
                                .single_word = entry["single_word"].flag(false)};
    const bool normalized = entry["normalized"].flag(!tokens_[id].special);
    const std::string matched = normalized ? normalizer_.apply(content) : content;
    if (matched.size() > max_added_token_bytes) entry.fail(fmt::format("has over {} bytes", max_added_token_bytes));
    // A token that takes the space before it, by a normalizer's prefix, gives that back.
    if (!tokens_[id].special) tokens_[id].piece = decoder_.piece_of(matched);
    (normalized ? normalized_tokens_ : raw_tokens_).add(matched, token);
    if (normalized_tokens_.distinct_bytes() + raw_tokens_.distinct_bytes() > max_added_bytes) {
      entry.fail(fmt::format("takes the added tokens over {} bytes", max_added_bytes));
    }
  }

  void add_post_processor(const Section& processor) {
    if (!processor.present()) return;
    const std::string type = processor.type();
    if (type == "Sequence") {
      for (const Section& step : processor["processors"].items()) add_post_processor(step);
    } else if (type == "TemplateProcessing") {
      add_template(processor);
    } else if (type != "ByteLevel") {  // ByteLevel changes only offsets.
      processor.refuse_type("ByteLevel, TemplateProcessing, Sequence");
    }
  }

  void add_template(const Section& processor) {
    std::vector<std::int32_t> before;
    int texts = 0;
    for (const Section& piece : processor["single"].items()) {
      if (piece["Sequence"].present()) {
        ++texts;
        continue;
      }
      const Section ids = processor["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"];
      if (!ids.present()) ids.fail("is missing");
      const std::vector<Section> listed = ids.items();
      // An empty list counts too, since finding it takes a search.
      template_tokens_ += std::max<std::size_t>(1, listed.size());
      if (template_tokens_ > max_template_tokens)
        processor.fail(fmt::format("adds over {} tokens", max_template_tokens));
      for (const Section& id : listed) {
        if (bytes(id.id()).empty()) id.fail("is not in the vocabulary");
        (texts == 0 ? before : suffix_).push_back(id.id());
      }
    }
    if (texts != 1) processor["single"].fail("must hold the text exactly once");
    prefix_.insert(prefix_.begin(), before.begin(), before.end());
  }

  bpe::PreTokenizer pre_tokenizer_;
  bpe::Model model_;
  bpe::Normalizer normalizer_;
  bpe::Decoder decoder_;
  bpe::AddedTokens raw_tokens_;
  bpe::AddedTokens normalized_tokens_;
  bpe::Vocabulary added_ids_;
  std::vector<Token> tokens_;  // The index is the token's id.
  std::vector<std::int32_t> prefix_;
  std::vector<std::int32_t> suffix_;
  std::size_t template_tokens_ = 0;
};

Tokenizer::Tokenizer(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer Tokenizer::from_file(const fs::path& path) {
  return from_json(read_bounded(path, max_json_bytes), path.string());
}

Tokenizer Tokenizer::from_json(std::string_view text, std::string_view source, std::string_view declared) {
  bpe::Document document = bpe::read_document(text, source);
  const std::string beside = fmt::format("tokenizer_config.json beside {}", source);
  const Json more = declared.empty() ? Json() : parse_json(declared, beside);
  return Tokenizer(std::make_shared<Pipeline>(document, Section(document.settings, source), Section(more, beside)));
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return pipeline_->encode(text, add_special_tokens);
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, bool skip_special, std::size_t limit) const {
  return pipeline_->decode(ids, skip_special, limit);
}

std::string_view Tokenizer::token_bytes(std::int32_t id) const { return pipeline_->bytes(id); }

bool Tokenizer::is_special(std::int32_t id) const { return pipeline_->is_special(id); }

std::optional<std::int32_t> Tokenizer::find(std::string_view token) const { return pipeline_->find(token); }

std::int32_t Tokenizer::size() const { return pipeline_->size(); }

}  // namespace troupe
