#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/layouts.hpp>

namespace troupe {

constexpr std::int64_t pages_for(std::int64_t tokens) { return divide_up(tokens, page_tokens); }

/// The pages that hold the first `tokens` of a prompt or a completion. It may have further pages, for the next tokens.
struct PageList {
  std::vector<std::int32_t> pages;
  std::int64_t tokens = 0;
  /// For a prompt, it is the PagePool's generation when the list got its first page.
  std::int64_t generation = -1;
  /// In a model with recurrent layers, these are the list's own slot and the slot that holds the state after `tokens`.
  /// The second is a snapshot's until the list goes on from there.
  std::int32_t slot = no_state, latest_slot = no_state;
  /// If it is above 0, the prompt's state after this many tokens is to be kept as a snapshot.
  std::int64_t fork = 0;
};

/// Hands out the pages and the slots of recurrent state of a cache, and lets prompts that begin alike share their whole
/// pages.
///
/// A page is free again as soon as no list has it. Keeping it for a later prompt would make the cache touch all of its
/// memory, and a prefix that many prompts have is nearly always held by one of them.
///
/// A recurrent state cannot be cut back to an earlier token. So with recurrent layers, prompts share pages only up to a
/// snapshot of the state, which stays with the last of those pages.
class PagePool {
 public:
  explicit PagePool(CacheSize size);

  std::int64_t free_pages() const { return std::ssize(free_); }
  std::int64_t free_slots() const { return std::ssize(free_slots_); }
  bool has_states() const { return slots_ > 0; }
  /// Whether grow() would find what it needs.
  bool has_room(const PageList& list, std::int64_t tokens) const;
  /// Gives the list pages for this many tokens, and a slot of its own if the model needs one.
  void grow(PageList& list, std::int64_t tokens);
  void release(PageList& list);

  /// Starts the list of a prompt, with the offered pages that hold its beginning. That never includes its last token,
  /// which has to go through the model for its logits.
  PageList start_prompt(std::span<const std::int32_t> prompt);
  /// Offers other prompts the pages of `list` that have become whole since it had `old_tokens`. With recurrent layers
  /// it offers them only as the list reaches its fork, and then makes its slot their snapshot.
  void offer(PageList& list, std::span<const std::int32_t> prompt, std::int64_t old_tokens);
  /// Frees the snapshots on the list's pages but for the first, which is the likeliest to serve other prompts too.
  void drop_inner_snapshots(const PageList& list, const std::function<bool(std::int32_t slot)>& is_needed);
  /// Call it when the weights change. No prompt that starts later gets a page of one that has started already.
  void start_generation();

 private:
  /// A key is the page before, or -1, and a page's own tokens. Every list that has a page has the one before it too, so
  /// no key outlives the page that it names.
  using Key = std::pair<std::int32_t, std::array<std::int32_t, page_tokens>>;
  using Offers = std::map<Key, std::int32_t>;

  struct Page {
    std::int32_t holders = 0, snapshot = no_state;
    std::optional<Offers::iterator> offer;
  };

  void drop_snapshot(Page& page);
  static Key key_of(const PageList& list, std::span<const std::int32_t> prompt, std::int64_t index);

  /// It has entries only as far as pages have been used.
  std::vector<Page> pages_;
  std::vector<std::int32_t> free_, free_slots_;
  Offers offers_;
  std::int64_t slots_, snapshots_ = 0, generation_ = 0;
};

}  // namespace troupe
